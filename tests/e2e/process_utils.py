"""The processes, ports and locks of a run. Every wait here also watches for deaths and signals."""

import contextlib
import fcntl
import os
import re
import sys
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from afdserve.errors import AfdError
from afdserve.launch.deployment import Launch
from afdserve.launch.supervisor import Supervisor
from afdserve.ports import reserve_ports
from tests.e2e.launches import shell_line
from tests.e2e.settings import ROOT

POLL_S = 0.1
PROGRESS_S = 30.0
GRACE_S = 30.0
KILLED_INSIDE = re.compile(r"which did not stop in time|force killing|sending SIGKILL")
"""How a server says that it had to kill a process of its own."""


class GateFailure(AfdError):
    """The scenario cannot go on."""


class Interrupted(Exception):
    """A signal asked the run to stop."""


class Ports(NamedTuple):
    api: int
    ffn_health: int
    afd: int
    """FFN rank r listens on `afd + r`."""


@contextlib.contextmanager
def reserved_ports(ffn_ranks):
    with reserve_ports(2 + ffn_ranks) as first:
        yield Ports(first, first + 1, first + 2)


def tool(name, module, *arguments, env=None):
    """The launch of one of the gate's own modules."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return Launch(name, command, {"PYTHONPATH": path, **(env or {})})


class Processes:
    """A scenario's children, each with a log in `folder`. Leaving the context stops them all."""

    def __init__(self, folder, stop_request):
        self.folder, self._stop_request = folder, stop_request
        self.problems = []
        """What went wrong in stopping children."""
        self.launched = {}
        """Each child's command line, by name and in order."""
        self.watchers = []
        """Called during every wait; they raise GateFailure."""
        self._services, self._tails = [], {}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._logs = stack.enter_context(contextlib.ExitStack())
            self._supervisor = stack.enter_context(Supervisor())
            stack.callback(self.stop_all)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._exit.close()

    def say(self, text):
        with contextlib.suppress(OSError):  # A closed pipe must not cut the clean-up short.
            print(f"[{self.folder.name}] {text}", flush=True)

    def _start(self, launch):
        self.check()
        path = self.folder / f"{launch.name}.log"
        file = self._logs.enter_context(path.open("a", buffering=1, encoding="utf-8"))
        tail = self._tails[launch.name] = deque(maxlen=12)
        self.launched[launch.name] = shell_line(launch)
        print(f"$ {shell_line(launch)}", file=file)

        def log(line):
            tail.append(line[:300])
            if KILLED_INSIDE.search(line):
                self.problems.append(f"A process of {launch.name} needed SIGKILL: {line.strip()}")
            file.write(f"{line}\n")

        self.say(f"starting {launch.name}; its log is {path}")
        return self._supervisor.start(launch.name, launch.command, os.environ | launch.env, log)

    def _failure(self, child):
        reason = child.describe_exit()
        if child.error is not None:
            return GateFailure(f"{child.name} failed: {reason}")
        return GateFailure("\n    ".join([reason, *list(self._tails[child.name])]))

    def serve(self, launch):
        """Start a child that must live until it is stopped."""
        self._services.append(self._start(launch))

    def run(self, launch, timeout_s):
        """Run a child that must succeed and leave nothing behind."""
        child = self._start(launch)
        self.wait_for(lambda: not child.alive, launch.name, timeout_s)
        if child.process.returncode:
            raise self._failure(child)
        self._stop(child)

    def check(self):
        if self._stop_request.signal:
            raise Interrupted
        for child in self._services:
            if not child.alive:
                raise self._failure(child)
        for watch in self.watchers:
            watch()

    def wait_for(self, condition, what, timeout_s):
        started = time.monotonic()
        report_at = PROGRESS_S
        while True:
            self.check()
            if condition():
                return
            waited = time.monotonic() - started
            if waited > timeout_s:
                raise GateFailure(
                    f"Timed out after {timeout_s:.0f} s waiting for {what}. See the logs, and "
                    "raise AFD_E2E_TIMEOUT_S if this machine is only slow."
                )
            if waited > report_at:
                self.say(f"waiting for {what} ({waited:.0f} s)")
                report_at *= 2
            time.sleep(POLL_S)

    @contextlib.contextmanager
    def locked(self, path, what, timeout_s):
        """Exclude other processes. The lock goes with its holder, however that ends."""

        def acquired():
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            return False

        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            self.wait_for(acquired, f"another process to finish {what}", timeout_s)
            yield

    def _stop(self, child):
        stopped = self._supervisor.stop([child], GRACE_S)
        for name in stopped.killed:
            self.problems.append(f"{name} ignored SIGTERM for {GRACE_S:.0f} s and needed SIGKILL.")
        for process in stopped.leaked:
            self.problems.append(f"Process {process} was left behind.")

    def stop_all(self):
        """Callers stop before what they call: the evaluator, then attention, then FFN."""
        order = {"attention": 1, "baseline": 1, "ffn": 2}
        children = sorted(self._supervisor.children, key=lambda child: order.get(child.name, 0))
        self._services, self.watchers = [], []
        for child in children:
            self._stop(child)


def in_background(function):
    """A future on a daemon thread, so that a request that hangs cannot hold up the exit."""
    future = Future()

    def call():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
