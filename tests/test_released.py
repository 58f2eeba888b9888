"""What the last release offered still works. released.json lists it, and only ever grows."""

import argparse
import functools
import importlib
import inspect
import json
import re
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from afdserve import _moved, cli, config
from afdserve.monitor.metrics import Scrape, attention_metrics, ffn_metrics
from tests.toy import Deployment, assert_answers

ROOT = Path(__file__).parents[1]
PATTERNS = "benchmarks/profiles/**/*.json", "tests/released_profiles/*"
PROFILES = sorted(path for pattern in PATTERNS for path in ROOT.glob(pattern))
RELEASED = json.loads((ROOT / "tests/released.json").read_text())
PAGE = (ROOT / "docs/python.md").read_text()


def find(path):
    module, _, name = path.partition(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(f"afdserve.{module}"))


@pytest.mark.parametrize("module", sorted({path.split(":")[0] for path in RELEASED["names"]}))
def test_each_name_takes_its_arguments_in_their_order_and_needs_no_other(module):
    assert f"`{module}`" in PAGE
    for path, before in RELEASED["names"].items():
        if path.startswith(f"{module}:") and (found := find(path)) is not None and before:
            now = inspect.signature(found).parameters
            assert list(now)[: len(before)] == before, path
            assert all(now[name].default is not now[name].empty for name in [*now][len(before) :])


def test_the_pages_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.S)
    exec(example, names := {})
    assert names["answer"].shape == (5, 32) and names["answer"].any()


@pytest.mark.parametrize(("old", "new"), _moved.MOVED.items())
def test_an_old_path_is_the_module_itself(old, new):
    parent, _, name = old.rpartition(".")
    module = importlib.import_module(old)
    assert module is importlib.import_module(new) and module.__name__ == new
    assert getattr(importlib.import_module(parent), name) is module


@pytest.mark.parametrize("path", PROFILES, ids=lambda x: f"{x.parent.name}/{x.name}")
def test_a_stored_profile_opens_whole(path):
    stored, profile = json.loads(path.read_text()), find("bench.profile:read_profile")(path)
    assert stored.items() <= json.loads(profile.as_json()).items()


def test_every_flag_and_key_is_still_known():
    for command, flags in RELEASED["flags"].items():
        parser = cli.build_parser()
        for word in command.split()[1:]:
            (kinds,) = (x for x in parser._actions if isinstance(x, argparse._SubParsersAction))
            parser = kinds.choices[word]
        assert set(flags) <= set(parser._option_string_actions), command
    assert set(RELEASED["keys"]) <= {
        *config._PARSERS,
        *config.KEY_ALIASES,
        *config._CONNECTOR_PARSERS,
    }


def test_every_metric_is_still_exported():
    with Deployment() as d:
        d.ffn()
        assert_answers(exchange := d.attention(), 5)
        registry = CollectorRegistry()
        registry.register(Scrape(lambda: ffn_metrics(d.status())))
        registry.register(Scrape(lambda: attention_metrics(d.status(), exchange.caller.server)))
        exported = re.findall(r"# TYPE (\w+)", generate_latest(registry).decode())
    assert set(RELEASED["metrics"]) <= set(exported)
