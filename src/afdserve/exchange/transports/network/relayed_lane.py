"""One lane's traffic to one FFN rank, in the relay: write the rows, post, and read the answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from afdserve.backends.memory import HostRegion
from afdserve.errors import ProtocolError
from afdserve.exchange.control.messages import Post
from afdserve.exchange.lane import layout as mailbox
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import Mailbox, Rows
from afdserve.exchange.transports.network import fp8
from afdserve.exchange.transports.network.nixl_agent import Agent, Place, Run, Transfer, memory_for

CPU = torch.device("cpu")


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

    def __init__(self, box: Mailbox, rows: Rows) -> None:
        self.memory = box.payload.data
        self.outgoing, self.incoming = Place.of(rows.hidden), Place.of(rows.answer)
        self._row_bytes = mailbox.row_bytes(box.identity)

    def load(self, needed: np.ndarray) -> list[Run]:
        return row_runs(needed, self._row_bytes)

    def unload(self, needed: np.ndarray) -> None:
        pass


class Fp8Payload(Payload):
    """The rows pass through a buffer of the relay's own. The lane's device packs them."""

    def __init__(self, box: Mailbox, rows: Rows) -> None:
        width, device = box.identity.hidden_size, rows.hidden.device
        size = box.tokens * fp8.packed_row_bytes(width)
        self._region = HostRegion(size) if memory_for(device) == CPU else None
        if self._region is None:
            self.memory = on_device = torch.empty(size, dtype=torch.uint8, device=device)
        else:
            self.memory, on_device = self._region.data, self._region.on(device)
        self.outgoing = self.incoming = Place.of(self.memory)
        self._rows, self._packed = rows, fp8.PackedRows(on_device, box.tokens, width)

    @staticmethod
    def _chosen(needed: np.ndarray) -> torch.Tensor | None:
        return None if needed.all() else torch.from_numpy(np.flatnonzero(needed))

    def load(self, needed: np.ndarray) -> list[Run]:
        self._packed.pack(self._rows.hidden[: len(needed)], self._chosen(needed))
        return [Run(0, 0, int(np.count_nonzero(needed)) * self._packed.row_bytes)]

    def unload(self, needed: np.ndarray) -> None:
        self._packed.unpack(self._rows.answer[: len(needed)], self._chosen(needed))

    def close(self) -> None:
        if self._region is not None:
            self._region.close()


class Mirror(NamedTuple):
    """The lane's counterpart on the FFN rank."""

    agent: Agent
    name: str
    rows: Place
    answer: Place
    post: Callable[[Post], None]


class Flight(NamedTuple):
    request: int
    needed: np.ndarray
    runs: list[Run]
    post: Post


class Route:
    def __init__(
        self, lane: int, box: Mailbox, doorbell: Doorbell, slot: int, shard: int, experts: range,
        form: Callable[[Mailbox, Rows], Payload],
    ) -> None:  # fmt: skip
        self._lane, self._box, self._doorbell = lane, box, doorbell
        self._slot, self._shard, self._experts = slot, shard, experts
        rows = box.rows(slot, CPU)
        self._ids, self._weights = rows.ids.numpy(), rows.weights.numpy()
        self.payload = form(box, rows)
        self.mirror: Mirror | None = None
        """Nothing is sent until this is set."""
        self.transfer: Transfer | None = None
        """The write or read that is under way."""
        self._read: Transfer | None = None
        """Prepared while the experts work, and kept until the answer has arrived."""
        self._flight: Flight | None = None

    def advance(self) -> bool:
        """Do what can be done without waiting. Returns whether there was anything."""
        mirror, flight, transfer = self.mirror, self._flight, self.transfer
        if mirror is None:
            return False
        if flight is None:
            request = self._box.unanswered(self._shard, self._slot)
            if request is not None:
                self._send(mirror, request)
            return request is not None
        if transfer is None or not transfer.done():
            return False
        if transfer is self._read:
            self.payload.unload(flight.needed)
            self._finish(flight.request)
        else:
            mirror.post(flight.post)
            self._read = mirror.agent.prepare(
                "READ", mirror.name, flight.runs, self.payload.incoming, mirror.answer
            )
        self.transfer = None
        transfer.release()
        return True

    def _send(self, mirror: Mirror, request: int) -> None:
        tokens = mailbox.tokens_of(request)
        ids, weights = self._ids[:tokens], self._weights[:tokens]
        needed = mailbox.rows_needing(self._experts, ids)
        if not (count := int(np.count_nonzero(needed))):
            self._finish(request)
            return
        runs = self.payload.load(needed)
        self.transfer = mirror.agent.prepare(
            "WRITE", mirror.name, runs, self.payload.outgoing, mirror.rows
        )
        self.transfer.start()
        if count < tokens:
            ids, weights = ids[needed], weights[needed]
        routing = ids.tobytes() + weights.tobytes()
        post = Post(self._lane, mailbox.layer_of(request), count, routing)
        self._flight = Flight(request, needed, runs, post)

    def answered(self) -> None:
        if self._read is None or self.transfer is not None:
            raise ProtocolError("an answer to no request")
        self.transfer = self._read
        self.transfer.start()

    def _finish(self, request: int) -> None:
        self._flight = self._read = None
        self._box.mark_answered(self._shard, self._slot, request)
        self._doorbell.ring()

    def release(self) -> None:
        """Call last, once no transfer is moving."""
        for transfer in {self.transfer, self._read}:
            if transfer is not None:
                transfer.release()
        self.payload.close()
