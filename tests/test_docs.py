"""The docs and deployment files name only what the code has, and all of it."""

import json
import re
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from afdserve import config
from afdserve.monitor.metrics import Scrape, attention_metrics, ffn_metrics
from afdserve.vllm_plugin.command_lines import SETTING_FLAGS
from tests.toy import Deployment, assert_answers, eventually

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def status():
    with Deployment() as d:
        d.ffn()
        assert_answers(d.attention(), 5)
        return eventually(lambda: (now := d.status()).of("ffn")[0]["answer_seconds"] and now)


def test_the_manual_and_the_dashboard_name_the_metrics_that_exist(status):
    registry, server = CollectorRegistry(), status.of("attention")[0]["server"]
    registry.register(Scrape(lambda: ffn_metrics(status)))
    registry.register(Scrape(lambda: attention_metrics(status, server)))
    text = generate_latest(registry).decode()
    assert 'afd_ffn_batch_tokens_bucket{le="4",rank="0",shard="0"} 0.0' in text
    assert 'afd_ffn_batch_tokens_bucket{le="8",rank="0",shard="0"} 1.0' in text
    named = re.compile(r"afd_(?:ffn|attention)_\w+")
    manual = set(named.findall((ROOT / "docs/operations.md").read_text()))
    assert manual == set(re.findall(r"# TYPE (\w+)", text))
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    assert set(named.findall(str(panels))) <= set(named.findall(text))


def test_every_setting_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    keys = {*config._PARSERS, *config._CONNECTOR_PARSERS}
    assert set(re.findall(r"^\| `([a-z0-9_]+)`(?: \(`\w+`\))? \|", page, re.M)) == keys
    assert all(f"`{name}`" in page for name in [*config.KEY_ALIASES, *SETTING_FLAGS])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for path in re.findall(r"`([\w/]+/\w+\.(?:py|json|yaml))`", text):
        assert (ROOT / path).exists() or (ROOT / "src/afdserve" / path).exists(), path
