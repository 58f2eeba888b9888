"""The relay: a process beside an attention rank that carries its lanes over NIXL.

To the attention rank the relay looks like a `local` FFN rank, so the forward pass is the same on
both transports. It is a process and not a thread because loading a CUDA module can block every
thread of a process until its streams drain, and a stream that waits for the relay never would.
"""

import contextlib
import socket
import subprocess
import sys
import threading

import msgspec

from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.messages import Identity
from afdserve.logs import log

PROGRAM = "afdserve.exchange.transports.network.relay_process"
FINISH_S = 1.0
"""How long a relay may outlive its rank to finish its transfers. Over TCP, UCX aborts a process
that cannot send the reply to a read, and that process would be the FFN rank."""


class Job(msgspec.Struct):
    """Comes with two sockets: one to the attention rank, and its open connection to a peer."""

    identity: Identity
    shard: int
    follows_skips: bool
    device: str
    interface: str | None
    fp8: bool = False


class Relay:
    """The attention rank's handle on its relay process, which exits when this is closed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def adopt(self, far: Channel, job: Job) -> Channel:
        """Hand over the connection `far`. The channel returned stands in for it."""
        near, relays_end = socket.socketpair()
        with self._lock, relays_end:
            if self._running is not None and (status := self._running[0].poll()) is not None:
                log.warning("The network relay ended with status %d. Starting another.", status)
                self._running[1].close()
                self._running = None
            if self._running is None:
                jobs, inherited = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with inherited:
                    command = [sys.executable, "-m", PROGRAM]
                    self._running = subprocess.Popen(command, stdin=inherited.fileno()), jobs
            descriptors = [relays_end.fileno(), far.socket.fileno()]
            socket.send_fds(self._running[1], [msgspec.msgpack.encode(job)], descriptors)
        far.close()
        return Channel(near)

    def close(self) -> None:
        with self._lock:
            running, self._running = self._running, None
        if running is not None:
            process, jobs = running
            jobs.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(FINISH_S)
            process.kill()
            process.wait()
