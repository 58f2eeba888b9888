"""A `subprocess.Popen` that asks a warm process for a fork where it can."""

import contextlib
import fcntl
import hashlib
import inspect
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.warm.programs import READ_ON_IMPORT, preload_for

ROOT = Path(__file__).parents[2]
FOLDER = "AFD_TEST_WARM_FOLDER"
TIMEOUT_S = 400
ColdPopen = subprocess.Popen
_warm_processes = []


@contextlib.contextmanager
def shared_folder():
    """Where a run's warm processes listen. They end with the first process that enters this."""
    if FOLDER in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="afd-warm-", suffix=f"-{os.getpid()}") as folder:
        os.environ[FOLDER] = folder
        yield
        del os.environ[FOLDER]


def _start_warm_process(preload, env, address):
    room = " " * 65536  # For each fork's own command line and environment.
    inherited = {**os.environ, **{name: env.get(name) for name in READ_ON_IMPORT}, "ROOM": room}
    owner = os.environ[FOLDER].rpartition("-")[2]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        return ColdPopen(
            [sys.executable, "-um", "tests.warm.server", preload, owner, room],
            env={name: value for name, value in inherited.items() if value is not None},
            cwd=ROOT,
            stdin=listener,
            start_new_session=True,
        )


class ForkingPopen(ColdPopen):
    """Uses the warm processes that there are. One that it started would count as a leak."""

    _line = None
    """The connection on which a fork's pid and then its exit status arrive."""

    def _find(self, preload, env):
        key = repr([preload, *map(env.get, READ_ON_IMPORT)])
        address = os.path.join(os.environ[FOLDER], hashlib.sha256(key.encode()).hexdigest()[:12])
        with open(f"{address}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.path.exists(address):
                self._missing(preload, env, address)
            return address if os.path.exists(address) else None

    def _missing(self, preload, env, address):
        pass

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        unusual = any(given[name] for name in ("shell", "executable", "preexec_fn", "pass_fds"))
        if unusual or not isinstance(given["args"], list | tuple):
            return super()._execute_child(*arguments)
        command = [os.fsdecode(word) for word in given["args"]]
        env = dict(os.environ if given["env"] is None else given["env"])
        preload = preload_for(command, env)
        if not (address := preload and self._find(preload, env)):
            return super()._execute_child(*arguments)

        request = {"command": command, "env": env, "session": given["start_new_session"]}
        request["cwd"] = os.path.abspath(given["cwd"] or ".")
        ends = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        streams = [number if end == -1 else end for number, end in enumerate(ends)]
        self._line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._line.settimeout(TIMEOUT_S)
        self._line.connect(address)
        socket.send_fds(self._line, [json.dumps(request).encode()], streams)
        self.pid = int(self._line.recv(32))
        self._line.setblocking(False)
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        self._close_pipe_fds(*(given[name] for name in pipes))

    def poll(self):
        if self._line is None:
            return super().poll()
        with self._waitpid_lock, contextlib.suppress(BlockingIOError):
            if self.returncode is None:
                self.returncode = int(self._line.recv(32))
                self._line.close()
        return self.returncode

    def wait(self, timeout=None):
        if self._line is None:
            return super().wait(timeout)
        deadline = time.monotonic() + (TIMEOUT_S if timeout is None else timeout)
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout or TIMEOUT_S)
            time.sleep(0.01)
        return self.returncode


class WarmingPopen(ForkingPopen):
    """Also starts each warm process when it is first needed."""

    def _missing(self, preload, env, address):
        _warm_processes.append(_start_warm_process(preload, env, address))
