"""The gate's two guides against the code."""

import itertools
import re
import shlex
import subprocess
import sys

import pytest

from tests.e2e import runner
from tests.e2e.parity import MEAN_SHARE, TOLERANCE
from tests.e2e.settings import BACKENDS, ROOT, SIZES, VARIABLES, Settings
from tests.e2e.suites import RESIDENT, SUITES

README = (ROOT / "tests/e2e/README.md").read_text()
SKILL = (ROOT / ".agents/skills/run-e2e/SKILL.md").read_text()
GATE = ["baseline-graph", "afd-eager", "afd-graph", "afd-graph-dbo", "afd-resident"]
both = pytest.mark.parametrize("guide", [README, SKILL], ids=["README", "SKILL"])


def table(guide, heading):
    """The rows, as lists of cells, of the table whose head starts with `heading`."""
    lines = guide[guide.index(f"\n| {heading} |") :].strip().splitlines()[2:]
    rows = itertools.takewhile(lambda line: line.startswith("|"), lines)
    return [[cell.strip().replace("`", "") for cell in row.split("|")[1:-1]] for row in rows]


def collect(*arguments):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [*command, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert done.returncode in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED), done.stdout
    return {line for line in done.stdout.splitlines() if line.startswith("tests/e2e/")}


def nodes(wanted):
    return {s.node(one) for s in SUITES.values() for one in s.scenarios if wanted(one)}


@pytest.fixture(scope="module")
def collected():
    return collect("tests/e2e")


def test_pytest_collects_the_table_and_the_marker_selects_the_gate(collected, monkeypatch):
    monkeypatch.setenv("AFD_E2E_BACKEND", "cpu")
    assert collected == nodes(lambda scenario: True)
    assert collect("tests/e2e", "-m", "gate") == nodes(lambda scenario: scenario.name in GATE)
    assert {suite.scenario("afd-resident") for suite in SUITES.values()} == {RESIDENT}


def test_the_marker_leaves_out_resident_experts_on_ascend(monkeypatch):
    monkeypatch.setenv("AFD_E2E_BACKEND", "npu")
    wanted = set(GATE) - {"afd-resident"}
    assert collect("tests/e2e", "-m", "gate") == nodes(lambda scenario: scenario.name in wanted)


def test_scenarios_run_only_when_asked_for():
    others = [path for path in (ROOT / "tests").iterdir() if path.name != "e2e"]
    assert collect("tests", *(f"--ignore={path}" for path in others)) == set()


@both
def test_every_node_named_collects_and_every_suite_has_a_command(guide, collected):
    named = set(re.findall(r"tests/e2e/models/[\w/.:\[\]-]+", guide))
    for name in named:
        assert any(re.match(rf"{re.escape(name)}($|[/:\[])", node) for node in collected), name
    assert {name.split("/")[3] for name in named if "::" in name} == set(SUITES)


@both
def test_models_and_topologies_are_those_of_the_table(guide):
    expected = []
    for suite in SUITES.values():
        split = [one for one in suite.scenarios if one.gate and one.topology and one != RESIDENT]
        (topology,) = {str(one.topology) for one in split}
        others = [f"{one.name} {one.topology}" for one in suite.scenarios if not one.gate]
        expected.append([suite.name, suite.model, topology, ", ".join(others)])
    assert table(guide, "Suite | Model") == expected
    assert f"`{RESIDENT.name}` is {RESIDENT.topology} in every suite" in guide


@both
def test_variables_and_their_defaults_are_those_of_the_code(guide):
    defaults = {name: row[1] for row in table(guide, "Variable") for name in row[0].split(", ")}
    assert set(defaults) == set(re.findall(r"\b(?:AFD|HF)_[A-Z0-9_]+", guide)) == set(VARIABLES)
    usual = Settings("cpu")
    assert defaults["AFD_E2E_SIZE"] == usual.size
    assert defaults["AFD_GSM8K_LIMIT"] == str(usual.gsm8k_limit)
    assert defaults["AFD_GSM8K_THRESHOLD"] == str(usual.gsm8k_threshold)


@both
def test_every_runner_command_is_accepted(guide, monkeypatch):
    monkeypatch.setenv("AFD_E2E_SIZE", "mini")
    commands = re.findall(r"python -m tests\.e2e\.runner ([^#\n]+)", guide)
    assert {runner.main([*shlex.split(command), "--dry-run"]) for command in commands} == {0}


def test_the_stated_tolerances_are_those_applied():
    stated = {row[0]: [float(cell) for cell in row[2:4]] for row in table(README, "dtype")}
    assert stated == {
        dtype: pytest.approx([most, most * MEAN_SHARE], rel=0.05)
        for dtype, most in TOLERANCE.items()
    }


def test_the_support_matrix_has_a_cell_for_every_suite_backend_and_size():
    rows = table(README, "Suite | Back end | " + " | ".join(f"`{size}`" for size in SIZES))
    assert [tuple(row[:2]) for row in rows] == list(itertools.product(SUITES, BACKENDS))
    assert all(all(row) for row in rows)
