"""Two-rank `torch.distributed` groups, which stand apart from the default group."""

import datetime
import socket
from typing import Any

import torch
import torch.distributed as dist

ATTENTION, FFN = 0, 1
MEET_TIMEOUT = datetime.timedelta(seconds=120)
BACKENDS = {"cpu": "Gloo", "cuda": "NCCL", "npu": "HCCL"}


def wire_device(own: torch.device, peer_type: str) -> torch.device:
    """Where messages are staged: on the accelerator if both ranks have the same kind."""
    return own if own.type == peer_type else torch.device("cpu")


def host_store(host: str) -> dist.TCPStore:
    """A store that listens on `host` alone, at a port of the system's choice."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, 2, True, MEET_TIMEOUT, wait_for_workers=False,
        master_listen_fd=listener.detach(), use_libuv=False,
    )  # fmt: skip


def join_store(host: str, port: int) -> dist.TCPStore:
    return dist.TCPStore(host, port, 2, False, MEET_TIMEOUT, use_libuv=False)


def _backend(store: dist.Store, rank: int, device: torch.device, host: str, timeout: Any) -> Any:
    classes: Any = dist
    if device.type == "cpu":
        options = classes.ProcessGroupGloo._Options()
        options._timeout, options._threads = timeout, 1
        options._devices = [classes.ProcessGroupGloo.create_device(hostname=host)]
        return classes.ProcessGroupGloo(store, rank, 2, options)
    if device.type == "cuda":
        options = classes.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return classes.ProcessGroupNCCL(store, rank, 2, options)
    from afdserve.backends.npu.hccl import hccl_group

    return hccl_group(store, rank, device, timeout)


class Pair:
    """Both ranks construct it at the same time, each on the thread that will use it."""

    def __init__(
        self,
        store: dist.Store,
        lane: int,
        rank: int,
        device: torch.device,
        own_host: str,
        timeout_s: float,
    ) -> None:
        self._other, self._on_host = 1 - rank, device.type == "cpu"
        timeout = max(datetime.timedelta(seconds=timeout_s), MEET_TIMEOUT)
        self._group = _backend(
            dist.PrefixStore(f"lane{lane}", store), rank, device, own_host, timeout
        )
        # Device back ends connect on first use, for each direction, and block while they do.
        probe = torch.zeros(16, dtype=torch.uint8, device=device)
        for sender in (ATTENTION, FFN):
            (self.send if rank == sender else self.receive)(probe).wait()
        probe.cpu()

    def send(self, data: torch.Tensor) -> dist.Work:
        return self._group.send([data], self._other, 0)

    def receive(self, data: torch.Tensor) -> dist.Work:
        return self._group.recv([data], self._other, 0)

    def under_way(self, work: dist.Work) -> bool:
        """Whether to poll again before `work.wait()`. Gloo cannot be polled, only waited for."""
        return not self._on_host and not work.is_completed()

    def abort(self) -> None:
        if not self._on_host:
            self._group.abort()
