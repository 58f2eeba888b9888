"""The form in which the attention side's rows travel, and the memory that they travel from."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch

from afdserve.backends import backend_of
from afdserve.backends.base import Backend
from afdserve.backends.cpu import host
from afdserve.exchange.lane.layout import LaneMemory, Rows
from afdserve.exchange.transports.network.fp8 import PackedRows, packed_row_bytes


class Run(NamedTuple):
    """Bytes to move, and their offset on each side."""

    here: int
    there: int
    size: int


def row_runs(needed: np.ndarray, row_bytes: int) -> list[Run]:
    """A run for each stretch of True. At the far end they lie one after another."""
    if np.count_nonzero(needed) == len(needed):
        return [Run(0, 0, len(needed) * row_bytes)]
    edges = np.flatnonzero(np.diff(needed, prepend=False, append=False)) * row_bytes
    starts, sizes = edges[::2], edges[1::2] - edges[::2]
    return list(map(Run, starts.tolist(), (np.cumsum(sizes) - sizes).tolist(), sizes.tolist()))


def bytes_of(matrix: torch.Tensor) -> memoryview:
    """Of a contiguous tensor in host memory."""
    return matrix.view(-1).view(torch.uint8).numpy().data


class Payload(ABC):
    """One slot's rows. `needed` has a flag for each row of the request."""

    memory: torch.Tensor
    """All that a carrier may touch. Rows leave from `outgoing`, and answers enter `incoming`."""
    outgoing: torch.Tensor
    incoming: torch.Tensor

    @abstractmethod
    def load(self, needed: np.ndarray) -> list[Run]:
        """Make the rows ready to be sent. The answer comes back in the same runs."""

    @abstractmethod
    def unload(self, needed: np.ndarray) -> None:
        """Leave in the lane the answer that arrived."""

    def close(self) -> None:  # noqa: B027
        """Free what it allocated."""


class LanePayload(Payload):
    """The lane itself is sent from and received into."""

    def __init__(self, lane: LaneMemory, slot: int) -> None:
        rows = lane.rows(slot, host())
        self.memory, self.outgoing, self.incoming = lane.payload.data, rows.hidden, rows.answer
        self._row_bytes = rows.hidden[0].nbytes

    def load(self, needed: np.ndarray) -> list[Run]:
        return row_runs(needed, self._row_bytes)

    def unload(self, needed: np.ndarray) -> None:
        pass


class ExactRows:
    """`PackedRows` that changes no value."""

    def __init__(self, memory: torch.Tensor, like: torch.Tensor) -> None:
        self.row_bytes = like[0].nbytes
        self._rows = memory[: like.nbytes].view(like.dtype).view(like.shape)
        self._on_own_stream = backend_of(memory.device).side_stream()

    def pack(self, rows: torch.Tensor, chosen: torch.Tensor | None) -> None:
        with self._on_own_stream():
            source = rows if chosen is None else rows[chosen.to(rows.device)]
            self._rows[: len(source)] = source

    def unpack(self, rows: torch.Tensor, chosen: torch.Tensor | None) -> None:
        with self._on_own_stream():
            if chosen is None:
                rows[:] = self._rows[: len(rows)]
            else:
                rows[chosen.to(rows.device)] = self._rows[: len(chosen)]


class StagedPayload(Payload):
    """The rows pass through a buffer in the memory of `home`. The lane's device fills it."""

    def __init__(self, rows: Rows, home: Backend, *, fp8: bool) -> None:
        tokens, width = rows.hidden.shape
        size = tokens * packed_row_bytes(width) if fp8 else rows.hidden.nbytes
        self._rows, self._region = rows, home.allocate(size)
        self.memory = self.outgoing = self.incoming = self._region.data
        buffer = backend_of(rows.hidden.device).view(self._region)
        self._staged = PackedRows(buffer, tokens, width) if fp8 else ExactRows(buffer, rows.hidden)

    @staticmethod
    def _chosen(needed: np.ndarray) -> torch.Tensor | None:
        return None if needed.all() else torch.from_numpy(np.flatnonzero(needed))

    def load(self, needed: np.ndarray) -> list[Run]:
        self._staged.pack(self._rows.hidden[: len(needed)], self._chosen(needed))
        return [Run(0, 0, int(np.count_nonzero(needed)) * self._staged.row_bytes)]

    def unload(self, needed: np.ndarray) -> None:
        self._staged.unpack(self._rows.answer[: len(needed)], self._chosen(needed))

    def close(self) -> None:
        self._region.close()


def payload_of(lane: LaneMemory, slot: int, owner: Backend, *, rdma: bool, fp8: bool) -> Payload:
    """Only RDMA touches the memory of the `owner`'s device, and only where its writes are ordered.

    Otherwise a kernel that was already queued could read an answer before all of it has landed.
    """
    home = owner if lane.on_device and rdma and owner.orders_rdma_writes else host()
    if fp8 or (lane.on_device and home is not owner):
        return StagedPayload(lane.rows(slot, host()), home, fp8=fp8)
    return LanePayload(lane, slot)
