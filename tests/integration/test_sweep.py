"""The sweep of architectures, and the table that it writes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from afdserve.errors import ConfigError
from tests.conftest import OLDER_VLLM
from tests.sweep import table
from tests.sweep.forks import Failure, Fork, call

ROOT = Path(__file__).parents[2]


def test_the_sweep_rewrites_its_part_of_a_page_and_hides_no_failure(tmp_path):
    common = {"versions": "vLLM 1", "vllm_file": "shared", "ffn_tokens": 7, "difference": 2e-6}
    rows = [{**common, "name": name, "result": "matches"} for name in "AB"]
    rows.append({**common, "name": "C", "result": "fails", "why": "No /some/file | here"})
    page = tmp_path / "page.md"
    page.write_text(f"before\n{table.START}\nstale\n{table.END}\nafter\n")
    table.write(rows, page)
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "2 of 3 architectures match, from 1 of vLLM's model files. The others: 1 fails." in text
    assert "| `A` | `shared` | 7 | 2e-06 | not run |" in text
    assert "| `C` | fails | No ... / here |" in text


def test_the_plugin_names_no_architecture():
    sources = "".join(
        path.read_text() for path in (ROOT / "src/afdserve/vllm_plugin").rglob("*.py")
    )
    assert not re.findall(r"\w+For(?:CausalLM|ConditionalGeneration)", sources)


def _refuse():
    raise ConfigError("Not this one.")


def test_a_refusal_is_told_from_a_crash(tmp_path):
    assert call(tmp_path / "log", divmod, 7, 2) == (3, 1)
    for function, arguments, reason, refusal in [
        (_refuse, (), "^Not this one.$", True),
        (divmod, (1, 0), "^ZeroDivisionError", False),
        (sys.exit, (), "died", False),
    ]:
        with (
            Fork(tmp_path / "log", function, *arguments) as fork,
            pytest.raises(Failure, match=reason) as caught,
        ):
            fork.result()
        assert caught.value.refusal == refusal


@pytest.mark.engine
def test_models_that_load_or_route_their_own_way_match(tmp_path):
    names = ["GptOssForCausalLM", "MiniMaxM2ForCausalLM", "Ernie4_5_MoeForCausalLM"]
    names += ["OlmoeForCausalLM"] * (not OLDER_VLLM)  # Served by the Transformers back end.
    command = [sys.executable, "-m", "tests.sweep", *names, "--results", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    for name in names:
        row = json.loads((tmp_path / name / "result.json").read_text())
        assert row["result"] == "matches" and row["from_transformers"] < 1e-3
