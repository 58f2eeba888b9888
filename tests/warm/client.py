"""A `subprocess.Popen` that asks a warm process for a fork where it can."""

import contextlib
import hashlib
import inspect
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.warm.programs import READ_ON_IMPORT, preload_for

ROOT = Path(__file__).parents[2]
TIMEOUT_S = 400
ColdPopen = subprocess.Popen


class WarmProcesses:
    """The warm processes that listen in `folder`. Forks use them, but start no more."""

    def __init__(self, folder):
        self.folder = folder

    def _path(self, preload, env):
        key = repr([preload, *map(env.get, READ_ON_IMPORT)])
        return os.path.join(self.folder, hashlib.sha256(key.encode()).hexdigest()[:12])

    def address(self, preload, env):
        path = self._path(preload, env)
        return path if os.path.exists(path) else None

    def popen(self):
        """The class to put in place of `subprocess.Popen`."""
        return type("Popen", (ForkingPopen,), {"warm": self})


class OwnedWarmProcesses(WarmProcesses, contextlib.ExitStack):
    """Starts each when it is first needed. They end with this context, or with this process."""

    def __init__(self):
        contextlib.ExitStack.__init__(self)
        super().__init__(self.enter_context(tempfile.TemporaryDirectory(prefix="afd-warm-")))
        self._lock = threading.Lock()

    def address(self, preload, env):
        path = self._path(preload, env)
        with self._lock:
            if not os.path.exists(path):
                self._start(preload, env, path)
        return path

    def _start(self, preload, env, path):
        inherited = {**os.environ, **{name: env.get(name) for name in READ_ON_IMPORT}}
        room = " " * 65536  # For each fork's own command line and environment.
        with socket.socket(type=socket.SOCK_SEQPACKET, family=socket.AF_UNIX) as listener:
            listener.bind(path)
            listener.listen()
            process = ColdPopen(
                [sys.executable, "-um", "tests.warm.server", preload, str(listener.fileno()), room],
                env={k: v for k, v in inherited.items() if v is not None} | {"WARM_ROOM": room},
                cwd=ROOT,
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        self.callback(process.communicate, timeout=60)
        self.callback(process.kill)


class ForkingPopen(ColdPopen):
    warm: WarmProcesses
    _line = None
    """The connection on which a fork's pid and then its exit status arrive."""

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        unusual = any(given[name] for name in ("shell", "executable", "preexec_fn", "pass_fds"))
        if unusual or not isinstance(given["args"], list | tuple):
            return super()._execute_child(*arguments)
        command = [os.fsdecode(word) for word in given["args"]]
        env = dict(os.environ if given["env"] is None else given["env"])
        preload = preload_for(command, env)
        if not (address := preload and self.warm.address(preload, env)):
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
