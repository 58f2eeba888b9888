"""A NIXL agent over UCX: RDMA where there is any, and TCP otherwise."""

import ipaddress
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from afdserve.errors import ConfigError, Refused
from afdserve.exchange.transports.network import rdma
from afdserve.exchange.transports.network.payload import Run

LOOPBACK = "lo"
TRANSFER_TIMEOUT_S = 30.0
PROGRESS_SLEEP_US = 100_000
"""The longest sleep of NIXL's thread between events. With 0, its default, it never sleeps."""
TCP_SEGMENT = "256k"
"""Over TCP, UCX moves reads and GPU memory in segments of 8 KiB, each with its own system call and
device copy. A receiver's segments must be as large as its sender's."""


def check_interface(name: str | None) -> None:
    known = [*psutil.net_if_addrs(), *rdma.devices()]
    for device in rdma.named_devices(name) if name else []:
        if device not in known:
            raise ConfigError(
                f"network_interface {device!r} does not exist. This host has {', '.join(known)}."
            )


def interface_of(address: str) -> str:
    """Loopback answers at addresses that it does not list, such as Debian's 127.0.1.1."""
    if ipaddress.ip_address(address).is_loopback:
        return LOOPBACK
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise Refused(f"no interface has the address {address}. Name one with network_interface")


class Place(NamedTuple):
    """An address in host memory, or in that of the GPU with this index."""

    address: int
    device_index: int | None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Place":
        return cls(tensor.data_ptr(), tensor.device.index)


class Transfer:
    def __init__(self, nixl: Any, agent: Any, handle: int) -> None:
        self._nixl, self._agent, self._handle = nixl, agent, handle
        self._deadline = 0.0

    def start(self) -> None:
        """It may be started again once it is done."""
        self._deadline = time.monotonic() + TRANSFER_TIMEOUT_S
        self._agent.postXferReq(self._handle, "")

    def done(self) -> bool:
        if self._agent.getXferStatus(self._handle) == self._nixl.NIXL_SUCCESS:
            return True
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"a transfer took more than {TRANSFER_TIMEOUT_S:g} s")
        return False

    def moving(self) -> bool:
        """Whether it has neither finished nor failed."""
        try:
            return bool(self._agent.getXferStatus(self._handle) == self._nixl.NIXL_IN_PROG)
        except Exception:  # NIXL's exceptions share no base class.
            return False

    def release(self) -> None:
        self._agent.releaseXferReq(self._handle)


class Agent:
    """For use by one thread. NIXL's own exceptions pass through.

    A `passive` agent has a thread that serves its peers' transfers. Any other works only while
    one of its own transfers is polled, and so never contends with such a thread.
    """

    def __init__(self, interface: str | None, own_address: str, *, passive: bool) -> None:
        try:
            from nixl import _bindings as nixl
        except ImportError as error:
            raise ConfigError(
                f"NIXL is missing ({error}). Run `pip install nixl`, or set network_backend to tcp."
            ) from None
        # Left alone, UCX opens every interface. Without RDMA, keep to the control connection's.
        self._guessed, by_rdma = None, rdma.carries(own_address, interface)
        if interface is None and not by_rdma and "UCX_NET_DEVICES" not in os.environ:
            interface = self._guessed = interface_of(own_address)
        if interface:
            os.environ["UCX_NET_DEVICES"] = interface.replace(" ", "")
            # UCX would leave out a bridge, even if that is all it is given.
            os.environ.setdefault("UCX_TCP_BRIDGE_ENABLE", "y")
        if not by_rdma:
            # NIXL insists on cuda_copy wherever there is a GPU, even for a rank on the CPU.
            has_gpu = Path("/dev/nvidiactl").exists()
            os.environ.setdefault("UCX_TLS", "tcp,self,cuda_copy" if has_gpu else "tcp,self")
        os.environ.setdefault("UCX_TCP_TX_SEG_SIZE", TCP_SEGMENT)
        os.environ.setdefault("UCX_TCP_RX_SEG_SIZE", TCP_SEGMENT)
        settings = nixl.nixlAgentConfig()
        settings.useProgThread, settings.pthrDelay = passive, PROGRESS_SLEEP_US
        self._nixl, self._agent = nixl, nixl.nixlAgent(f"afd-{uuid.uuid4().hex}", settings)
        self._agent.createBackend("UCX", {})

    def check_serves(self, own_address: str) -> None:
        """Refuse a peer that reached us at `own_address`, if UCX could not then reach it."""
        if self._guessed == LOOPBACK and (needed := interface_of(own_address)) != LOOPBACK:
            raise Refused(
                f"its first network peer came over loopback, and this one over {needed}. Set "
                f'network_interface to "lo,{needed}" on the FFN rank'
            )

    def _kind(self, device_index: int | None) -> Any:
        return self._nixl.DRAM_SEG if device_index is None else self._nixl.VRAM_SEG

    def _registration(self, tensors: list[torch.Tensor]) -> Any:
        index = tensors[0].device.index
        entries = [(tensor.data_ptr(), tensor.nbytes, index or 0, "") for tensor in tensors]
        return self._nixl.nixlRegDList(self._kind(index), entries)

    def register(self, tensor: torch.Tensor) -> Callable[[], None]:
        """Returns the call that undoes it."""
        registration = self._registration([tensor])
        self._agent.registerMem(registration, [])
        return lambda: self._agent.deregisterMem(registration, [])

    def describe(self, tensors: list[torch.Tensor]) -> bytes:
        """What a peer needs to reach these registered tensors, and no others."""
        return bytes(self._agent.getLocalPartialMD(self._registration(tensors), True, []))

    def meet(self, description: bytes) -> str:
        return str(self._agent.loadRemoteMD(description).decode())

    def forget(self, peer: str) -> None:
        self._agent.invalidateRemoteMD(peer)

    def prepare(
        self, operation: str, peer: str, runs: list[Run], here: Place, there: Place
    ) -> Transfer:
        """A READ or WRITE, not yet started."""
        local, remote = (
            self._nixl.nixlXferDList(
                self._kind(index), [(address + run[side], run.size, index or 0) for run in runs]
            )
            for side, (address, index) in enumerate((here, there))
        )
        kind = getattr(self._nixl, f"NIXL_{operation}")
        handle = self._agent.createXferReq(kind, local, remote, peer, "", [])
        return Transfer(self._nixl, self._agent, handle)
