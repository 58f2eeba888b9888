"""Runs part of a benchmark in a process of its own, which never outlives this one."""

import importlib
import json
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from afdserve.errors import AfdError, report
from afdserve.launch.supervisor import Supervisor

RESULT = "afd-bench-result: "
TIMEOUT_S = 3600


def run_child(module: str, env: Mapping[str, str] = os.environ, **arguments: Any) -> Any:
    """What `module.measure(**arguments)` returns. Both pass through JSON."""
    results = []

    def log(line: str) -> None:
        if line.startswith(RESULT):
            results.append(json.loads(line.removeprefix(RESULT)))
        else:
            print(line, file=sys.stderr)

    with Supervisor() as supervisor:
        command = [sys.executable, "-m", __name__, module, json.dumps(arguments)]
        child = supervisor.start("The benchmark", command, env, log)
        deadline = time.monotonic() + TIMEOUT_S
        while child.alive:
            if time.monotonic() > deadline:
                raise AfdError(f"The benchmark took over {TIMEOUT_S} s. Ask for fewer sizes.")
            time.sleep(0.2)
        failure = child.describe_exit()
    if not results:
        raise AfdError(failure)
    return results[0]


if __name__ == "__main__":
    try:
        result = importlib.import_module(sys.argv[1]).measure(**json.loads(sys.argv[2]))
    except AfdError as error:
        os._exit(report(error))
    print(f"\n{RESULT}{json.dumps(result)}", flush=True)
    os._exit(0)
