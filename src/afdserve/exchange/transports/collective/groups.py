"""Two-rank `torch.distributed` groups, which stand apart from the default group."""

import datetime
import socket
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from afdserve.backends.base import Backend
from afdserve.backends.cpu import host

ATTENTION, FFN = 0, 1
MEET_TIMEOUT = datetime.timedelta(seconds=120)
ADVICE = (
    "The collective connector needs direct routes, both ways, to ports that the system picks. "
    "Open them, or use the network connector"
)


def wire(own: Backend, peer: str) -> Backend:
    """Where messages are staged: on the accelerator if both ranks have the same kind."""
    return own if own.name == peer else host()


def group_timeout(seconds: float) -> datetime.timedelta:
    return max(datetime.timedelta(seconds=seconds), MEET_TIMEOUT)


def listen_for_store(address: str) -> socket.socket:
    """On `address` alone, at a port of the system's choice."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family)


def host_store(listener: socket.socket) -> dist.TCPStore:
    address, port, *_ = listener.getsockname()
    return dist.TCPStore(
        address, port, 2, True, MEET_TIMEOUT, wait_for_workers=False,
        master_listen_fd=listener.detach(), use_libuv=False,
    )  # fmt: skip


def join_store(address: str, port: int, timeout: datetime.timedelta) -> dist.TCPStore:
    return dist.TCPStore(address, port, 2, False, timeout, use_libuv=False)


class Pair:
    """Both ranks construct it at the same time. `check` raises to give up."""

    def __init__(
        self,
        store: dist.Store,
        lane: int,
        rank: int,
        backend: Backend,
        own_host: str,
        timeout: datetime.timedelta,
        check: Callable[[], None],
    ) -> None:
        self._other, self.backend = 1 - rank, backend
        own_store = dist.PrefixStore(f"lane{lane}", store)
        self._group = backend.process_group(own_store, rank, own_host, timeout)
        # Device back ends connect on first use, for each direction, and block while they do.
        probe = torch.zeros(16, dtype=torch.uint8, device=backend.device)
        try:
            for sender in (ATTENTION, FFN):
                work = (self.send if rank == sender else self.receive)(probe)
                while self.under_way(work):
                    check()
                    time.sleep(1e-3)
                work.wait()
        except (RuntimeError, OSError):
            self.abort()
            raise
        probe.cpu()

    def send(self, data: torch.Tensor) -> dist.Work:
        return self._group.send([data], self._other, 0)

    def receive(self, data: torch.Tensor) -> dist.Work:
        return self._group.recv([data], self._other, 0)

    def under_way(self, work: dist.Work) -> bool:
        """Whether to poll again before `work.wait()`. Gloo cannot be polled, only waited for."""
        return self.backend.polls_transfers and not work.is_completed()

    def abort(self) -> None:
        if self.backend.polls_transfers:
            self._group.abort()
