"""One lane's traffic to one FFN rank, in the relay: write the rows, then read the answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from afdserve.backends import backend_of
from afdserve.backends.cpu import host
from afdserve.errors import ProtocolError
from afdserve.exchange.control.lane_messages import Dispatch
from afdserve.exchange.lane import layout
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import LaneMemory, Rows
from afdserve.exchange.transports.network import fp8
from afdserve.exchange.transports.network.nixl_agent import Agent, Place, Run, Transfer, memory_for
from afdserve.exchange.transports.network.relay import Job


def row_runs(needed: np.ndarray, row_bytes: int) -> list[Run]:
    """A run for each stretch of True. At the far end they lie one after another."""
    if needed.all():
        return [Run(0, 0, len(needed) * row_bytes)]
    edges = np.flatnonzero(np.diff(needed, prepend=False, append=False)) * row_bytes
    starts, sizes = edges[::2], edges[1::2] - edges[::2]
    return list(map(Run, starts.tolist(), (np.cumsum(sizes) - sizes).tolist(), sizes.tolist()))


class Payload(ABC):
    """The form in which a slot's rows travel. `needed` has a flag for each row of the request."""

    memory: torch.Tensor
    """All that NIXL may touch, of which it writes from `outgoing` and reads into `incoming`."""
    outgoing: Place
    incoming: Place

    @abstractmethod
    def load(self, needed: np.ndarray) -> list[Run]:
        """Make the rows ready to be written. The answer comes back in the same runs."""

    @abstractmethod
    def unload(self, needed: np.ndarray) -> None:
        """Leave in the lane the answer that was read."""

    def close(self) -> None:  # noqa: B027
        """Free what it allocated."""


class ExactPayload(Payload):
    """NIXL reads and writes the lane itself."""

    def __init__(self, lane: LaneMemory, rows: Rows) -> None:
        self.memory = lane.payload.data
        self.outgoing, self.incoming = Place.of(rows.hidden), Place.of(rows.answer)
        self._row_bytes = layout.row_bytes(lane.identity)

    def load(self, needed: np.ndarray) -> list[Run]:
        return row_runs(needed, self._row_bytes)

    def unload(self, needed: np.ndarray) -> None:
        pass


class Fp8Payload(Payload):
    """The rows pass through a buffer of the relay's own. The lane's device packs them."""

    def __init__(self, lane: LaneMemory, rows: Rows) -> None:
        width, backend = lane.identity.hidden_size, backend_of(rows.hidden.device)
        size = lane.tokens * fp8.packed_row_bytes(width)
        self._region = memory_for(backend).allocate(size)
        self.memory = self._region.data
        self.outgoing = self.incoming = Place.of(self.memory)
        self._rows, self._packed = (
            rows,
            fp8.PackedRows(backend.view(self._region), lane.tokens, width),
        )

    @staticmethod
    def _chosen(needed: np.ndarray) -> torch.Tensor | None:
        return None if needed.all() else torch.from_numpy(np.flatnonzero(needed))

    def load(self, needed: np.ndarray) -> list[Run]:
        self._packed.pack(self._rows.hidden[: len(needed)], self._chosen(needed))
        return [Run(0, 0, int(np.count_nonzero(needed)) * self._packed.row_bytes)]

    def unload(self, needed: np.ndarray) -> None:
        self._packed.unpack(self._rows.answer[: len(needed)], self._chosen(needed))

    def close(self) -> None:
        self._region.close()


class LaneCopy(NamedTuple):
    """The lane's counterpart on the FFN rank."""

    agent: Agent
    name: str
    rows: Place
    answer: Place
    announce: Callable[[Dispatch], None]


class _Pending(NamedTuple):
    request: int
    needed: np.ndarray
    runs: list[Run]
    header: Dispatch


class RelayedLane:
    def __init__(
        self, number: int, memory: LaneMemory, doorbell: Doorbell, slot: int, job: Job
    ) -> None:
        self._number, self._memory, self._doorbell = number, memory, doorbell
        self._slot, self._shard, self._sends_skips = slot, job.shard, job.follows_skips
        memory.follows[slot] = job.follows_skips
        rows = memory.rows(slot, host())
        self._picks, self._weights = rows.picks.numpy(), rows.weights.numpy()
        self.payload = (Fp8Payload if job.fp8 else ExactPayload)(memory, rows)
        self.copy: LaneCopy | None = None
        """Nothing is sent until this is set."""
        self.transfer: Transfer | None = None
        """The write or read that is under way."""
        self._read: Transfer | None = None
        """Prepared while the experts work, and kept until the answer has arrived."""
        self._pending: _Pending | None = None

    def advance(self) -> bool:
        """Do what can be done without waiting. Returns whether there was anything."""
        copy, pending, transfer = self.copy, self._pending, self.transfer
        if copy is None:
            return False
        if pending is None:
            request = self._memory.unanswered(self._shard, self._slot)
            if request is not None:
                self._send(copy, request)
            return request is not None
        if transfer is None or not transfer.done():
            return False
        if transfer is self._read:
            self.payload.unload(pending.needed)
            self._pending = self._read = None
            self._memory.mark_answered(self._shard, self._slot, pending.request)
            self._doorbell.ring()
        else:
            copy.announce(pending.header)
            self._read = copy.agent.prepare(
                "READ", copy.name, pending.runs, self.payload.incoming, copy.answer
            )
        self.transfer = None
        transfer.release()
        return True

    def _send(self, copy: LaneCopy, request: int) -> None:
        layer, tokens = layout.layer_of(request), layout.tokens_of(request)
        picks, weights = self._picks[:tokens], self._weights[:tokens]
        needed = layout.rows_needing(self._shard, picks)
        # With tokens but no row, a replica has answered and the lane has moved on.
        if not (count := int(np.count_nonzero(needed))):
            self._memory.stamp[self._slot] = request
            if self._sends_skips:
                copy.announce(Dispatch(self._number, layer, 0))
            return
        runs = self.payload.load(needed)
        self.transfer = copy.agent.prepare(
            "WRITE", copy.name, runs, self.payload.outgoing, copy.rows
        )
        self.transfer.start()
        if count < tokens:
            picks, weights = picks[needed], weights[needed]
        header = Dispatch(self._number, layer, count, picks.tobytes() + weights.tobytes())
        self._pending = _Pending(request, needed, runs, header)

    def answered(self) -> None:
        if self._read is None or self.transfer is not None:
            raise ProtocolError("an answer to no request")
        self.transfer = self._read
        self.transfer.start()

    def release(self) -> None:
        """Call last, once no transfer is moving."""
        for transfer in {self.transfer, self._read}:
            if transfer is not None:
                transfer.release()
        self.payload.close()
