"""Child processes that never outlive their parent, with their output in one log."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import psutil

from afdserve.errors import ERROR_PREFIX
from afdserve.launch import reaper
from afdserve.launch.reaper import signal_group

TAGS = "AFD_SUPERVISED_BY"
"""Inherited by every descendant, so one that left its process group is still found."""
STRAGGLER_S = 2.0
UTF8 = {"PYTHONUTF8": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}
"""vLLM prints, and reads chat templates, in the locale's encoding."""


class Stopped(NamedTuple):
    """What went wrong in a stop; both are empty after a clean one."""

    killed: list[str]
    """Children that ignored SIGTERM."""
    leaked: list[str]
    """Processes that a child left behind, now killed."""


class Child:
    """A process in a session of its own, so that Ctrl-C reaches only the supervisor."""

    def __init__(
        self, name: str, command: Sequence[str], env: Mapping[str, str], log: Callable[[str], None]
    ) -> None:
        self.name, self.tag = name, secrets.token_hex(8)
        self.error: str | None = None
        """The first `afd: error:` line that it printed."""
        tags = f"{env.get(TAGS, '')} {self.tag}".strip()
        # SPT_NOENV keeps vLLM's process titles from overwriting the environment that we search.
        self.process = subprocess.Popen(
            command,
            env={**env, TAGS: tags, "SPT_NOENV": "1", "PYTHONUNBUFFERED": "1", **UTF8},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, args=(log,), daemon=True)
        self._reader.start()

    def _read(self, log: Callable[[str], None]) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                if self.error is None and ERROR_PREFIX in line:
                    self.error = line.partition(ERROR_PREFIX)[2].strip()
                with contextlib.suppress(OSError, ValueError):  # The child must never block.
                    log(line.rstrip("\n"))

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def describe_exit(self) -> str:
        self._reader.join(0.5)
        code = self.process.returncode
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return self.error or f"{self.name} {how}. Its last lines in the log say why."

    def descendants(self) -> list[psutil.Process]:
        """The child, if it lives, and every live process that it started."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                ours = os.getsid(process.pid) == self.process.pid
                ours = ours or self.tag in process.environ().get(TAGS, "")
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


class Supervisor:
    """Use as a context manager; leaving it stops whatever still runs."""

    def __init__(self) -> None:
        self.children: list[Child] = []
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop(list(self.children), 5.0)
        self._reaper.communicate()

    def _tell_reaper(self, sign: str, child: Child) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(f"{sign}{child.process.pid}", file=self._reaper.stdin, flush=True)

    def start(
        self, name: str, command: Sequence[str], env: Mapping[str, str], log: Callable[[str], None]
    ) -> Child:
        """`log` is called with each line of output, on another thread."""
        child = Child(name, command, env, log)
        self.children.append(child)
        self._tell_reaper("+", child)
        return child

    def stop(self, children: Sequence[Child], grace_s: float) -> Stopped:
        """SIGTERM, then SIGKILL after `grace_s`. Takes at most STRAGGLER_S + 1 s longer."""
        deadline = time.monotonic() + grace_s
        for child in children:
            if child.alive:
                child.process.terminate()
                signal_group(child.process.pid, signal.SIGCONT)
        _wait_until(lambda: not any(child.alive for child in children), deadline)
        stopped = Stopped([child.name for child in children if child.alive], [])
        if not stopped.killed:
            _wait_until(
                lambda: not any(child.descendants() for child in children),
                time.monotonic() + STRAGGLER_S,
            )
        for child in children:
            for process in child.descendants():
                with contextlib.suppress(psutil.Error):
                    if child.name not in stopped.killed:
                        stopped.leaked.append(f"{process.name()} ({process.pid}) of {child.name}")
                    process.kill()
            signal_group(child.process.pid, signal.SIGKILL)
        _wait_until(
            lambda: not any(child.alive or child.descendants() for child in children),
            time.monotonic() + 1.0,
        )
        for child in children:
            child._reader.join(0.2)
            self._tell_reaper("-", child)
            self.children.remove(child)
        return stopped


def _wait_until(condition: Callable[[], bool], deadline: float) -> None:
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


class StopRequest:
    """The first SIGINT, SIGTERM or SIGHUP received. Later ones cannot cut a clean-up short."""

    def __init__(self) -> None:
        self.signal: int | None = None

    def _handle(self, number: int, frame: object) -> None:
        self.signal = self.signal or number

    @classmethod
    @contextlib.contextmanager
    def listening(cls) -> Iterator["StopRequest"]:
        request, numbers = cls(), [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, request._handle) for number in numbers}
        try:
            yield request
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
