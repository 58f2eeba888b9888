"""What an FFN rank sees of an attention rank's lane, whatever the transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from afdserve.config import ConnectorSettings
from afdserve.errors import ProtocolError
from afdserve.exchange.control.messages import Attached, Identity, Post
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import Rows


class Station(NamedTuple):
    """The FFN rank, as a transport needs to know it."""

    identity: Identity
    device: torch.device
    shard: int
    doorbell: Doorbell
    settings: ConnectorSettings


class Signal(NamedTuple):
    """Device addresses with which a GPU can announce an answer by itself."""

    stamp_at: int
    wake_at: int


@dataclass(eq=False, slots=True)
class Request:
    """The first `tokens` of `rows` stay valid until the inbox is told `answered`.

    An inbox may then give the same object again, with the same `rows` and `signal`.
    """

    inbox: "Inbox"
    layer: int
    tokens: int
    rows: Rows
    signal: Signal | None = None
    stamp: int = 0
    """What `signal` announces."""
    addresses: bytes = b""
    """Where `rows` and `signal` lie, as noted by an executor that writes `signal` itself."""
    seen_at: float = 0.0


class Inbox(ABC):
    """Only the FFN rank's loop calls `take` and `answered`, in turn. They wait for no peer, except
    that a collective inbox lets its last answer leave before it receives again."""

    polled = False
    """Whether a request can arrive without the doorbell ringing."""

    def __init__(self, station: Station, lane: int, capacity: int) -> None:
        self.station, self.lane, self.capacity = station, lane, capacity
        self.answer_seconds = 0.0

    @abstractmethod
    def take(self) -> Request | None:
        """The lane's new request, if it has one."""

    @abstractmethod
    def answered(self, request: Request) -> None:
        """Tell the attention rank that `request.rows.answer` is complete."""

    def posted(self, post: Post) -> None:
        """Called on the connection's thread with a header that came over the socket."""
        raise ProtocolError("this transport takes no Post")

    def check(self, layer: int, tokens: int) -> None:
        layers = len(self.station.identity.layers)
        if layer >= layers:
            raise ProtocolError(f"layer {layer} is beyond the model's {layers} expert layers")
        if tokens > self.capacity:
            raise ProtocolError(f"{tokens} tokens are more than the lane's {self.capacity}")


@dataclass
class Attachment:
    """The outcome of an Attach. `close` runs on the loop, once no request is in flight."""

    reply: Attached
    inboxes: list[Inbox]
    close: Callable[[], None]
    descriptors: list[int] = field(default_factory=list)
    connect: Callable[[], None] = lambda: None
    """Runs on the loop when the peer sends Join, and may wait a bounded time for it."""
