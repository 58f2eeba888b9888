"""The form in which the attention side's rows travel, and the memory that they travel from."""

import itertools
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


def row_runs(rows: np.ndarray, row_bytes: int) -> list[Run]:
    """A run for each stretch of consecutive `rows`. At the far end they lie one after another."""
    edges = [0, *(np.flatnonzero(rows[1:] != rows[:-1] + 1) + 1).tolist(), len(rows)]
    firsts = rows.tolist()
    return [
        Run(firsts[start] * row_bytes, start * row_bytes, (stop - start) * row_bytes)
        for start, stop in itertools.pairwise(edges)
    ]


def bytes_of(matrix: torch.Tensor) -> memoryview:
    """Of a contiguous tensor in host memory."""
    return matrix.view(-1).view(torch.uint8).numpy().data


class Payload(ABC):
    """One slot's rows. `sent` indexes the request's rows, and `places` their answers' rows."""

    memory: torch.Tensor
    """All that a carrier may touch. Rows leave from `outgoing`, and answers enter `incoming`."""
    outgoing: torch.Tensor
    incoming: torch.Tensor

    @abstractmethod
    def load(self, sent: np.ndarray) -> list[Run]:
        """Make the rows ready to be sent."""

    @abstractmethod
    def room(self, places: np.ndarray) -> list[Run]:
        """Where the answer is received."""

    @abstractmethod
    def unload(self, places: np.ndarray) -> None:
        """Leave in the lane the answer that arrived."""

    def close(self) -> None:  # noqa: B027
        """Free what it allocated."""


class LanePayload(Payload):
    """The lane itself is sent from and received into."""

    def __init__(self, lane: LaneMemory, slot: int) -> None:
        rows = lane.rows(slot, host())
        self.memory, self.outgoing, self.incoming = lane.payload.data, rows.hidden, rows.answer
        self._row_bytes, self._answer_bytes = rows.hidden[0].nbytes, rows.answer[0].nbytes

    def load(self, sent: np.ndarray) -> list[Run]:
        return row_runs(sent, self._row_bytes)

    def room(self, places: np.ndarray) -> list[Run]:
        return row_runs(places, self._answer_bytes)

    def unload(self, places: np.ndarray) -> None:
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
        tokens, width = (answer := rows.answer[: len(rows.hidden)]).shape
        size = tokens * packed_row_bytes(width) if fp8 else answer.nbytes
        self._rows, self._region = rows, home.allocate(size)
        self.memory = self.outgoing = self.incoming = self._region.data
        buffer = backend_of(answer.device).view(self._region)
        self._leaving, self._arriving = (
            PackedRows(buffer, tokens, width) if fp8 else ExactRows(buffer, like)
            for like in (rows.hidden, answer)
        )

    @staticmethod
    def _select(matrix: torch.Tensor, rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor | None]:
        are_first = np.array_equal(rows, np.arange(len(rows)))
        return (matrix[: len(rows)], None) if are_first else (matrix, torch.from_numpy(rows))

    def load(self, sent: np.ndarray) -> list[Run]:
        self._leaving.pack(*self._select(self._rows.hidden, sent))
        return [Run(0, 0, len(sent) * self._leaving.row_bytes)]

    def room(self, places: np.ndarray) -> list[Run]:
        return [Run(0, 0, len(places) * self._arriving.row_bytes)]

    def unload(self, places: np.ndarray) -> None:
        self._arriving.unpack(*self._select(self._rows.answer, places))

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
