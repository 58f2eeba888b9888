"""The two ends of a transport: who calls what, when, and whether it blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from afdserve.backends.base import Backend
from afdserve.config import AfdConfig
from afdserve.errors import Refused
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.fields import Message
from afdserve.exchange.control.lane_messages import Attach, Attached
from afdserve.exchange.control.messages import Identity, Welcome
from afdserve.exchange.lane.base import Lane, LaneContext
from afdserve.exchange.lane.remote import RankContext, RemoteLane
from afdserve.exchange.transports.connection import Connection


class AttentionEnd(ABC):
    """An attention rank has one for each transport that it may use. The methods are in the order
    of their calls. `reach` and `attach` run on a link's thread, again after every loss, and raise
    `Unusable` to let the next transport try. The others run once, on the rank's own thread."""

    peer_maps_lanes = False
    """Whether the FFN rank writes to the lanes itself, so that nothing can stop a late answer."""

    def __init__(self, name: str, config: AfdConfig, identity: Identity, backend: Backend) -> None:
        self.name, self.config, self.identity, self.backend = name, config, identity, backend

    def reach(self, connection: Connection, welcome: Welcome) -> None:  # noqa: B027
        """Make the connection one that can carry `attach`. It may dial again."""

    def lane_home(self, welcome: Welcome) -> Backend:
        """Whose memory the lanes should lie in, for this peer. The host's wins over any other."""
        return self.backend

    @abstractmethod
    def open_lane(self, context: LaneContext, number: int, slots: int, home: Backend) -> Lane:
        """A lane that `slots` FFN endpoints will serve, by this transport or its fall-backs."""

    @abstractmethod
    def attach(self, connection: Connection, lanes: Sequence[Lane]) -> Attached:
        """Have the peer serve the lanes. Waits for its reply, within a bound."""

    def join(self, connections: Sequence[Connection], lanes: Sequence[Lane]) -> None:  # noqa: B027
        """Finish whatever needs every shard attached. May wait for the peers, within a bound."""

    def close(self) -> None:  # noqa: B027
        """Called after the connections have been shut down."""


class OwnLink(Protocol):
    """Takes a connection's requests and sends their answers itself, on the connection's thread."""

    def receive(self, timeout: float) -> Message | None:
        """In place of `Channel.receive`. It gives only the other messages."""

    def flush(self, deadline: float) -> None:
        """The loop has ended. Wait, until that moment at most, for its last answers to leave."""


@dataclass
class Attachment:
    """The outcome of an Attach. `close` runs on the loop, once no request is in flight."""

    reply: Attached
    lanes: Sequence[RemoteLane]
    close: Callable[[], None]
    descriptors: list[int] = field(default_factory=list)
    join: Callable[[], None] = lambda: None
    """Runs on a thread of its own when the peer sends Join, and waits a bounded time for it."""
    rest_s: float = 0.0
    """How long `close` is put off, because a departed peer could still write to the lanes."""
    link: OwnLink | None = None


class FfnEnd(ABC):
    """An FFN rank has one for each transport. Only its loop calls them. They wait for no peer."""

    def __init__(self, context: RankContext) -> None:
        self.context = context

    def accept(self, message: Attach, channel: Channel) -> Attachment:
        """`message` names this transport. `Refused` ends the peer; any other error declines it."""
        if message.fp8_rows and not self.context.fp8_rows:
            raise Refused(
                "this server sends its rows in FP8, as its first FFN ranks took them, and this "
                "rank's kernel does not. Give it their kind of GPU and --moe-backend, or restart "
                "the server with fp8_rows set to false"
            )
        return self._open(message, channel)

    @abstractmethod
    def _open(self, message: Attach, channel: Channel) -> Attachment: ...
