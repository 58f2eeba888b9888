"""One lane's traffic to one FFN rank, on the attention side: the rows go, and the answer comes."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from afdserve.backends.cpu import host
from afdserve.errors import ProtocolError
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.fields import Message
from afdserve.exchange.control.lane_messages import Answered, Dispatch
from afdserve.exchange.lane import layout
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.transports.network.claims import Claims
from afdserve.exchange.transports.network.nixl_agent import Agent, Place, Transfer
from afdserve.exchange.transports.network.payload import Payload, Run, bytes_of


class Destination(NamedTuple):
    """The FFN rank that answers in `slot`."""

    channel: Channel
    slot: int
    shard: int
    follows_skips: bool
    claims: Sequence[Claims]
    """By lane number. The same for every link of this process."""


class _Pending(NamedTuple):
    request: int
    header: Dispatch
    leaving: list[Run]
    arriving: list[Run]
    places: np.ndarray


class CarriedLane(ABC):
    """No method waits for the FFN rank."""

    transfer: Transfer | None = None
    """One that is under way, and that would go on without the connection."""

    def __init__(
        self, number: int, memory: LaneMemory, doorbell: Doorbell, to: Destination, payload: Payload
    ) -> None:
        self._number, self._memory, self._doorbell = number, memory, doorbell
        self._to, self._payload = to, payload
        memory.follows[to.slot] = to.follows_skips
        self._picks, self._weights = (part.numpy() for part in memory.routing(host()))
        self._pending: _Pending | None = None
        self._claims = to.claims[number] if to.slot in memory.common else None

    @property
    def may_write(self) -> bool:
        return not self._to.channel.is_closed

    def advance(self) -> bool:
        """Do what can be done now. Returns whether there was anything."""
        if self._pending is not None:
            return False
        to = self._to
        if (request := self._memory.unanswered(to.shard, to.slot)) is None:
            return False
        layer, tokens = layout.layer_of(request), layout.tokens_of(request)
        picks, weights = self._picks[:tokens], self._weights[:tokens]
        sent = places = np.flatnonzero(layout.rows_needing(to.shard, picks))
        # With tokens but no row, a replica has answered and the lane has moved on.
        if not (count := len(sent)):
            self._memory.stamp[to.slot] = request
            if to.follows_skips:
                to.channel.send(Dispatch(self._number, layer, 0))
            return True
        if count < tokens:
            picks, weights = picks[sent], weights[sent]
        if self._claims is not None:
            places = self._memory.answer_rows(to.shard, sent, picks)
            if not self._claims.take(self._memory, to.shard, request, self):
                return False
        header = Dispatch(self._number, layer, count, picks.tobytes() + weights.tobytes())
        runs = self._payload.load(sent), self._payload.room(places)
        self._pending = _Pending(request, header, *runs, places)
        self._send(self._pending)
        return True

    @abstractmethod
    def _send(self, pending: _Pending) -> None: ...

    def room(self) -> list[memoryview]:
        """Where the bytes go that follow an Answered."""
        return []

    @abstractmethod
    def answered(self) -> None: ...

    def _awaited(self) -> _Pending:
        if self._pending is None:
            raise ProtocolError("an answer to no request")
        return self._pending

    def _deliver(self) -> None:
        pending, self._pending = self._awaited(), None
        self._payload.unload(pending.places)
        with self._claims.ending(self._to.shard) if self._claims else contextlib.nullcontext():
            self._memory.mark_answered(self._to.shard, self._to.slot, pending.request)
        self._doorbell.ring()


class SocketLane(CarriedLane):
    """Rows follow their Dispatch, and the answer its Answered. Nothing outlives the connection."""

    def __init__(
        self, number: int, memory: LaneMemory, doorbell: Doorbell, to: Destination, payload: Payload
    ) -> None:
        super().__init__(number, memory, doorbell, to, payload)
        self._outgoing, self._incoming = bytes_of(payload.outgoing), bytes_of(payload.incoming)

    def _send(self, pending: _Pending) -> None:
        rows = [self._outgoing[at : at + size] for at, _, size in pending.leaving]
        self._to.channel.send(pending.header, rows=rows)

    def room(self) -> list[memoryview]:
        return [self._incoming[at : at + size] for at, _, size in self._awaited().arriving]

    def answered(self) -> None:
        self._deliver()


class LaneCopy(NamedTuple):
    """The lane's counterpart on the FFN rank."""

    agent: Agent
    name: str
    rows: Place
    answer: Place


class NixlLane(CarriedLane):
    """Write the rows, send Dispatch, and after Answered read the answer."""

    copy: LaneCopy
    """Set it before the first `advance`."""
    _read: Transfer | None = None
    """Prepared while the experts work, and kept until the answer has arrived."""

    @property
    def may_write(self) -> bool:
        read = self.transfer if self.transfer is self._read else None
        return super().may_write or (read is not None and read.moving())

    def _send(self, pending: _Pending) -> None:
        copy, here = self.copy, Place.of(self._payload.outgoing)
        self.transfer = copy.agent.prepare("WRITE", copy.name, pending.leaving, here, copy.rows)
        self.transfer.start()

    def advance(self) -> bool:
        if (transfer := self.transfer) is None:
            return super().advance()
        if not transfer.done():
            return False
        if transfer is self._read:
            self._read = None
            self._deliver()
        else:
            copy, pending, here = self.copy, self._awaited(), Place.of(self._payload.incoming)
            self._to.channel.send(pending.header)
            self._read = copy.agent.prepare("READ", copy.name, pending.arriving, here, copy.answer)
        self.transfer = None
        transfer.release()
        return True

    def answered(self) -> None:
        if self._read is None or self.transfer is not None:
            raise ProtocolError("an answer to no request")
        self.transfer = self._read
        self.transfer.start()

    def release(self) -> None:
        """Call last, once no transfer is moving."""
        transfers, self.transfer, self._read = {self.transfer, self._read}, None, None
        for transfer in transfers:
            if transfer is not None:
                transfer.release()


class Carrier:
    """The lanes of one connection. Any thread may call it."""

    def __init__(self, channel: Channel, lanes: Sequence[CarriedLane]) -> None:
        self.lanes, self._channel, self._lock = lanes, channel, threading.Lock()
        channel.room_for = self._room_for

    def _lane(self, message: Answered) -> CarriedLane:
        if message.lane >= len(self.lanes):
            raise ProtocolError(f"an answer for lane {message.lane} of {len(self.lanes)}")
        return self.lanes[message.lane]

    def _room_for(self, message: Message) -> list[memoryview]:
        return self._lane(message).room() if isinstance(message, Answered) else []

    def advance(self) -> bool:
        """Returns whether a request moved on."""
        moved = False
        with self._lock:
            for lane in self.lanes:
                while lane.advance():
                    moved = True
        return moved

    def answered(self, message: Answered) -> None:
        """A request may have been routed here meanwhile, and nobody would ring for it again."""
        with self._lock:
            lane = self._lane(message)
            lane.answered()
            lane.advance()

    def ring(self) -> None:
        """As a `Bell`, it sends on the caller's thread. The thread that receives sees a failure."""
        try:
            self.advance()
        except OSError:
            self._channel.shutdown()
