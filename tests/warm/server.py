"""The warm process: imports once, then forks for each request until the process OWNER ends.

python -m tests.warm.server PRELOAD OWNER ROOM   with a listening socket as standard input
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path

from tests.warm import launcher
from tests.warm.programs import PRELOADS


def _next_fork(listener, owner):
    """Returns only in a fork, with its connection, its request and its three streams."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while owner not in select.select([owner, listener], [], [])[0]:
        line, _ = listener.accept()
        if os.fork():
            line.close()
            continue
        # This process stays as the fork's parent, to report how it ends.
        listener.close()
        os.close(owner)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        request, streams, _, _ = socket.recv_fds(line, 1 << 20, 3)
        if not (pid := os.fork()):
            return line, json.loads(request), streams
        for stream in (0, 1, 2, *streams):
            os.close(stream)
        with contextlib.suppress(OSError):
            line.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        break
    os._exit(0)


def _show_in_proc(command, env):
    """Overwrite what /proc reports: supervisors find their descendants by the environment."""
    bounds = [int(field) for field in Path("/proc/self/stat").read_text().split()[-5:-1]]
    variables = [f"{name}={value}" for name, value in env.items()]
    for words, start, end in ((command, *bounds[:2]), (variables, *bounds[2:])):
        text = b"\0".join(map(os.fsencode, words))
        assert len(text) < end - start, "the warm process was started with too little room"
        ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)


def main():
    preload, owner = sys.argv[1], os.pidfd_open(int(sys.argv[2]))
    listener, before = socket.socket(fileno=os.dup(0)), dict(os.environ)
    gc.disable()
    for name in PRELOADS[preload]:
        importlib.import_module(name)
    gc.freeze()  # Or every fork's collections would copy the whole heap.
    gc.enable()
    set_by_imports = dict(os.environ.items() - before.items())

    line, request, streams = _next_fork(listener, owner)
    if request["session"]:
        os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # The old object still takes its descriptor for a file that it can seek in.
    sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    os.chdir(request["cwd"])
    os.environ.clear()
    ctypes.CDLL(None).clearenv()  # libc must keep no pointer into what is overwritten next.
    _show_in_proc(request["command"], request["env"])
    os.environ.update(set_by_imports | request["env"])
    with line:
        line.send(b"%d" % os.getpid())
    launcher.run(*request["command"][1:])


if __name__ == "__main__":
    main()
