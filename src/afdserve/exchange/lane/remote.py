"""What an FFN rank sees of an attention rank's lane, whatever the transport."""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from afdserve.backends.base import Backend
from afdserve.config import ConnectorSettings
from afdserve.errors import ProtocolError
from afdserve.exchange.control.lane_messages import Dispatch
from afdserve.exchange.control.messages import Identity
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import LaneMemory, Rows


class RankContext(NamedTuple):
    """The FFN rank, as its lanes and transports need to know it."""

    identity: Identity
    backend: Backend
    shard: int
    doorbell: Doorbell
    settings: ConnectorSettings
    fp8_rows: bool = False
    """Whether its experts take rows that dispatch has quantised."""
    is_compiled: bool = False
    """Whether its loop is, and so serves mapped lanes without Python."""


class Words(NamedTuple):
    """Host addresses with which compiled code can do what `take` and `answered` do."""

    request: int
    whole_route: int
    split_route: int
    stamp: int
    wake: int
    slot: int
    doorbell: int
    """The descriptor to ring after an answer with tokens, or -1 if nobody listens."""

    @classmethod
    def of(cls, memory: LaneMemory, shard: int, slot: int, doorbell: int) -> Self:
        words = (
            memory.request[shard:], memory.route[False][shard:], memory.route[True][shard:],
            memory.stamp[slot:], memory.wake[shard:],
        )  # fmt: skip
        return cls._make([*(np.asarray(x).ctypes.data for x in words), slot, doorbell])


@dataclass(eq=False, slots=True)
class Request:
    """The first `tokens` of `rows` stay valid until the lane is told `answered`.

    A lane may then give the same object again, with the same `rows`. With no tokens, the request
    only says that the lane has reached `layer` and skips this shard.
    """

    lane: "RemoteLane"
    layer: int
    tokens: int
    rows: Rows
    stamp: int = 0
    """A mapped lane's word for it."""
    addresses: bytes = b""
    """Where `rows` lie, as an executor has noted it."""
    seen_at: float = 0.0


class RemoteLane(ABC):
    """Only the FFN rank's loop calls `take` and `answered`, in turn. They wait for no peer."""

    polled = False
    """Whether a request can arrive without the doorbell ringing."""
    mapped: tuple[Words, Rows] | None = None
    """Set if every request is announced in these words, and lies in these rows."""

    def __init__(self, context: RankContext, number: int, capacity: int) -> None:
        self.context, self.number, self.capacity = context, number, capacity

    @abstractmethod
    def take(self) -> Request | None:
        """The lane's new request, if it has one."""

    @abstractmethod
    def answered(self, request: Request) -> None:
        """Tell the attention rank that `request.rows.answer` is complete, if it has tokens."""

    def follow(self, wanted: bool) -> None:  # noqa: B027
        """Whether other lanes may be held for this one, so that its skips should wake the loop."""

    def announce(self, header: Dispatch) -> None:
        """Called on the connection's thread with a header that came over the socket.

        It may wait for the peer, within a bound.
        """
        raise ProtocolError("this transport takes no Dispatch")

    def check(self, layer: int, tokens: int) -> None:
        layers = len(self.context.identity.layers)
        if layer >= layers:
            raise ProtocolError(f"layer {layer} is beyond the model's {layers} expert layers")
        if tokens > self.capacity:
            raise ProtocolError(f"{tokens} tokens are more than the lane's {self.capacity}")


class AnnouncedLane(RemoteLane):
    """A lane whose requests are announced on the control connection."""

    def __init__(self, context: RankContext, number: int, capacity: int) -> None:
        super().__init__(context, number, capacity)
        self._header: deque[Dispatch] = deque(maxlen=1)
        """Only a skip can be followed by another before it is taken, and is then out of date."""

    def announce(self, header: Dispatch) -> None:
        self.check(header.layer, header.tokens)
        self._header.append(header)
        self.context.doorbell.ring()

    def _take_header(self) -> Dispatch | None:
        return self._header.popleft() if self._header else None
