"""Turns the table in `suites.py` into pytest nodes, and runs each through the runner."""

from pathlib import Path

import pytest

from afdserve.launch.supervisor import StopRequest
from tests.e2e.runner import run_scenario
from tests.e2e.settings import read_settings, results_folder
from tests.e2e.suites import SUITES

HERE = Path(__file__).resolve().parent


def pytest_generate_tests(metafunc):
    """`test_<suite>` gets that suite's scenarios. The runner bounds its own waits."""
    if "scenario" in metafunc.fixturenames:
        suite = SUITES[metafunc.function.__name__.removeprefix("test_")]
        always = [pytest.mark.e2e, pytest.mark.timeout(0)]
        gate, backend = [pytest.mark.gate], read_settings()[0].backend
        cases = [
            pytest.param((suite, one), id=one.name, marks=always + gate * one.gates(backend))
            for one in suite.scenarios
        ]
        metafunc.parametrize("scenario", cases)


def pytest_collection_modifyitems(config, items):
    """A bare `pytest` starts no model: scenarios are selected by marker, or by a path in here."""
    start, marks = config.invocation_params.dir, config.getoption("-m")
    paths = [(start / argument.partition("::")[0]).resolve() for argument in config.args]
    if "gate" in marks or "e2e" in marks or any(path.is_relative_to(HERE) for path in paths):
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("e2e")])
    items[:] = [item for item in items if not item.get_closest_marker("e2e")]


@pytest.fixture(scope="session")
def results():
    return results_folder()


@pytest.fixture
def run(results):
    """`run(scenario)` is its report. A signal ends the whole pytest session after the clean-up."""

    def run(scenario):
        with StopRequest.listening() as stop_request:
            report = run_scenario(*scenario, results, stop_request)
        print(f"{report.as_markdown()}\nLogs and report: {report.folder}")
        if number := stop_request.signal:
            pytest.exit(f"stopped by signal {number}", returncode=128 + number)
        return report

    return run
