"""Runs scenarios of the end-to-end gate on real `vllm serve` processes.

    python -m tests.e2e.runner SUITE [SCENARIO ...] [--dry-run] [overrides]

Settings come from the environment; README.md lists them. The exit status is 0 if every scenario
passed, 1 if one failed, 2 for a wrong command line, and 128 + the signal that stopped it.
"""

import argparse
import itertools
import shlex
import sys
import time
import traceback
from pathlib import Path

from afdserve import doctor
from afdserve.config import DEFAULT_PORT
from afdserve.errors import ERROR_PREFIX, AfdError, ConfigError
from afdserve.launch.supervisor import StopRequest
from tests.e2e.cache import Cache
from tests.e2e.launches import afd_launches, baseline_launch, shell_line
from tests.e2e.parity import TOLERANCE
from tests.e2e.plan import PLANTS, Overrides, make_plan
from tests.e2e.process_utils import Interrupted, Ports, Processes, reserved_ports
from tests.e2e.report import Report
from tests.e2e.settings import SetupError, read_settings, results_folder
from tests.e2e.suites import BASELINE, SUITES
from tests.e2e.trial import Trial

NO_OVERRIDES = Overrides()


def _new_folder(results, name):
    for attempt in itertools.count(1):
        folder = results / (name if attempt == 1 else f"{name}-{attempt}")
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            continue
        except OSError as error:
            raise ConfigError(
                f"Cannot create {folder}: {error.strerror}. Set AFD_E2E_RESULTS to another folder."
            ) from None


def _preflight(suite, scenario, overrides, report):
    """The plan; or SetupError with all that is wrong, before anything has started."""
    settings, problems = read_settings()
    try:
        plan = make_plan(suite, scenario, settings, overrides)
        report.describe(plan)
    except ConfigError as error:
        problems += getattr(error, "problems", [str(error)])
        try:  # The model, the data and the hub can still be checked.
            plan = make_plan(suite, BASELINE, settings, NO_OVERRIDES)
        except SetupError:
            raise SetupError(problems) from None
    findings = doctor.examine(plan.needs())
    problems += [finding.text for finding in findings if finding.level == "problem"]
    if problems:
        raise SetupError(problems)
    return plan


def run_scenario(suite, scenario, results, stop_request, overrides=NO_OVERRIDES):
    """Run it, stop all that it started, and return the report, which is also under `results`."""
    name = "-".join(filter(None, [suite.name, scenario.name, overrides.plant]))
    folder, started = _new_folder(results, name), time.monotonic()
    report = Report(suite.name, scenario.name, str(folder))
    processes = Processes(folder, stop_request)
    try:
        plan = _preflight(suite, scenario, overrides, report)
        with reserved_ports(len(plan.ffn_devices)) as ports, processes:
            Trial(plan, ports, processes, Cache(results / "cache", plan, processes), report).run()
    except Interrupted:
        report.problems.append("A signal stopped the scenario before its end.")
    except AfdError as error:
        report.problems += getattr(error, "problems", [str(error)])
    except Exception:
        report.problems.append(f"The runner itself failed.\n{traceback.format_exc()}")
    report.problems += processes.problems
    report.launches, report.signal = processes.launched, stop_request.signal
    report.duration_s = round(time.monotonic() - started, 1)
    report.write(folder)
    return report


def launch_lines(suite, scenario, overrides):
    """What a run would start, with the usual ports in place of free ones."""
    settings, problems = read_settings()
    if problems:
        raise SetupError(problems)
    plan = make_plan(suite, scenario, settings, overrides)
    model, ports = plan.model if plan.full else "CHECKPOINT", Ports(8000, 8001, DEFAULT_PORT)
    launches = afd_launches(plan, model, ports) if scenario.topology else []
    for launch in [*launches, baseline_launch(plan, model, ports)]:
        yield f"# {suite.name}[{scenario.name}]: {launch.name}\n{shell_line(launch)}"


def _parser():
    parser = argparse.ArgumentParser(
        prog="python -m tests.e2e.runner", description=__doc__.splitlines()[0], allow_abbrev=False
    )
    add = parser.add_argument
    add("suite", choices=SUITES)
    add("scenarios", nargs="*", metavar="SCENARIO", help="default: the suite's gate scenarios")
    add("--dry-run", action="store_true", help="print the launch lines and start nothing")
    add("--results", type=Path, metavar="FOLDER", help="in place of AFD_E2E_RESULTS")
    add = parser.add_argument_group("overrides, which the report records").add_argument
    add("--connector", metavar="NAME", help="auto, local, network, collective or an alias")
    add("--topology", metavar="xAyF", help="such as 1A2F; x counts DP times TP")
    add("--async", dest="async_mode", action="store_const", const=True, help="async FFN ranks")
    add("--tensor-parallel-size", type=int, metavar="N", help="of the attention side")
    add("--dtype", choices=TOLERANCE, help="default: float32 on CPU, otherwise bfloat16")
    add(
        "--vllm-flags", type=shlex.split, action="extend", default=[], metavar="FLAGS",
        help="for every server, the baseline too; write --vllm-flags='--seed 1'",
    )  # fmt: skip
    add("--plant", choices=PLANTS, help="plant a fault, on which the scenario must fail")
    return parser


def main(arguments=None):
    args = _parser().parse_intermixed_args(arguments)
    suite, status = SUITES[args.suite], 0
    overrides = Overrides(
        args.connector, args.topology, args.async_mode, args.tensor_parallel_size, args.dtype,
        tuple(args.vllm_flags), args.plant,
    )  # fmt: skip
    try:
        scenarios = [suite.scenario(name) for name in args.scenarios]
        if not scenarios:
            backend = read_settings()[0].backend
            scenarios = [scenario for scenario in suite.scenarios if scenario.gates(backend)]
        if args.dry_run:
            for scenario in scenarios:
                print(*launch_lines(suite, scenario, overrides), sep="\n", end="\n\n")
            return 0
        results = args.results.resolve() if args.results else results_folder()
        with StopRequest.listening() as stop_request:
            for scenario in scenarios:
                report = run_scenario(suite, scenario, results, stop_request, overrides)
                print(f"\n{report.as_markdown()}\nLogs and report: {report.folder}\n", flush=True)
                status = max(status, report.exit_code)
                if stop_request.signal:
                    return 128 + stop_request.signal
        return status
    except ConfigError as error:
        print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
