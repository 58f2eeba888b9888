"""What a user of another vLLM version is told."""

import importlib
import logging
import os
import sys
import tomllib
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

from afdserve.errors import ConfigError
from afdserve.vllm_plugin import compat
from afdserve.vllm_plugin.command_lines import plugin_environment


@pytest.mark.parametrize(("installed", "warnings"), [("0.99.0", 1), ("0.35.0+cu130", 0)])
def test_an_untested_version_gets_one_warning(monkeypatch, installed, warnings):
    seen = []
    monkeypatch.setattr(compat, "version", lambda name: installed)
    monkeypatch.setattr(compat.log, "warning", lambda text, *values: seen.append(text % values))
    monkeypatch.setattr(os, "environ", {})
    compat.check_version()
    monkeypatch.setattr(os, "environ", plugin_environment(os.environ))  # As a rank inherits it.
    compat.check_version()
    assert len(seen) == warnings
    assert all(installed in text and "0.26.0, 0.35.0, 0.36.0" in text for text in seen)


def test_the_bounds_and_the_pins_follow_the_tested_versions():
    root, (oldest, *others) = Path(__file__).parents[2], compat.TESTED_VERSIONS
    beyond = int(others[-1].split(".")[1]) + 1
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    assert f"vllm>={oldest},<0.{beyond}" in project["dependencies"]
    for version, suffix in [(oldest, ""), *((other, f"-{other}") for other in others)]:
        assert f"vllm=={version}" in (root / f"constraints{suffix}.txt").read_text().split()


@pytest.mark.parametrize("shim", [compat.wrap, compat.replace])
def test_a_missing_hook_is_named(shim):
    with pytest.raises(ConfigError, match=r"has no logging\.no_such_hook, .* Install vllm=="):
        shim(logging, "no_such_hook", print)


@pytest.fixture
def empty_vllm(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("vllm.")]:
        monkeypatch.delitem(sys.modules, name)
    package = ModuleType("vllm")
    package.__path__ = []
    monkeypatch.setitem(sys.modules, "vllm", package)


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("from vllm.gone import Layer", "vllm.gone"),
        ("from vllm import Layer", "vllm.Layer"),
        ("importlib.import_module('vllm.gone')", "vllm.gone"),
    ],
)
def test_a_moved_module_is_named(empty_vllm, statement, name):
    with pytest.raises(ConfigError, match=f"has no {name}, "), compat.importing_vllm():
        exec(statement, {"__name__": "afdserve.vllm_plugin.seam", "importlib": importlib})


@pytest.mark.parametrize(
    ("importer", "statement"), [("vllm.ops", "import vllm._C"), ("afdserve.cli", "import gone")]
)
def test_other_failed_imports_are_not_blamed_on_the_version(empty_vllm, importer, statement):
    with pytest.raises(ImportError), compat.importing_vllm():
        exec(statement, {"__name__": importer})


def test_wrapping_twice_wraps_once():
    owner = SimpleNamespace(double=lambda value: 2 * value)

    def plus_one(original, value):
        return original(value) + 1

    compat.wrap(owner, "double", plus_one)
    compat.wrap(owner, "double", plus_one)
    assert owner.double(5) == 11
