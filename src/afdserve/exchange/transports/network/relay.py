"""The relay: a process beside an attention rank that carries its lanes over the network.

To the attention rank the relay looks like a `local` FFN rank, so the forward pass is the same on
both transports. It is a process and not a thread because loading a CUDA module can block every
thread of a process until its streams drain, and a stream that waits for the relay never would.
"""

import contextlib
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

import msgspec

from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.lane_messages import AttachNetwork
from afdserve.exchange.control.messages import Identity
from afdserve.exchange.transports.connection import ATTACH_TIMEOUT_S
from afdserve.logs import log

PROGRAM = "afdserve.exchange.transports.network.relay_process"
ACKNOWLEDGED = b"."
"""The relay's reply to each job. After the last, it asks for time to finish its transfers."""
LISTEN_S = 0.5


class Job(msgspec.Struct):
    """Comes with two sockets: one to the attention rank, and its open connection to a peer."""

    identity: Identity
    shard: int
    follows_skips: bool
    device: str
    interface: str | None
    offer: AttachNetwork


class Relay:
    """The attention rank's handle on its relay process, which exits when this is closed."""

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._attaching: set[Channel] = set()
        """While there is one, the relay may be busy for long, making a context or an agent."""
        self._closed = False

    @contextlib.contextmanager
    def adopting(self, far: Channel, job: Job) -> Iterator[Channel]:
        """Hand over the connection `far`. Attach, inside, on the channel that stands in for it."""
        near, relays_end = socket.socketpair()
        channel = Channel(near)
        with self._lock, relays_end, contextlib.ExitStack() as on_failure:
            on_failure.callback(channel.close)
            self._hand_over(job, [relays_end.fileno(), far.socket.fileno()])
            self._attaching.add(channel)
            on_failure.pop_all()
        far.close()
        try:
            yield channel
        finally:
            self._attaching.remove(channel)

    def _hand_over(self, job: Job, descriptors: list[int]) -> None:
        if self._closed:
            raise ConnectionAbortedError("the attention rank is shutting down")
        if self._running is not None and (status := self._running[0].poll()) is not None:
            log.warning("The network relay ended with status %d. Starting another.", status)
            self._kill()
        patience_s = self._patience_s if self._running else ATTACH_TIMEOUT_S
        if self._running is None:
            jobs, inherited = socket.socketpair(type=socket.SOCK_SEQPACKET)
            jobs.settimeout(LISTEN_S)
            with inherited:
                command = [sys.executable, "-m", PROGRAM]
                self._running = subprocess.Popen(command, stdin=inherited.fileno()), jobs
        socket.send_fds(self._running[1], [msgspec.msgpack.encode(job)], descriptors)
        deadline = time.monotonic() + patience_s
        while not self._closed and (time.monotonic() < deadline or self._attaching):
            with contextlib.suppress(TimeoutError):
                if self._running[1].recv(1):
                    return
                raise ConnectionResetError("the network relay ended")
        if not self._closed:
            log.warning("The network relay was silent for %g s. Starting another.", patience_s)
        self._kill()
        raise TimeoutError("the network relay was silent")

    def _kill(self) -> None:
        assert self._running is not None
        (process, jobs), self._running = self._running, None
        jobs.close()
        process.kill()
        process.wait()

    def close(self) -> None:
        self._closed = True
        with self._lock:
            if self._running is None:
                return
            process, jobs = self._running
            with contextlib.suppress(OSError):
                jobs.shutdown(socket.SHUT_WR)
                if jobs.recv(1):
                    jobs.close()
                    self._running = None
                    threading.Thread(target=process.wait, name="afd-reap", daemon=True).start()
                    return
            self._kill()
