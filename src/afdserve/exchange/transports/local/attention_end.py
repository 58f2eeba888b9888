"""The attention rank's end of `local`: it makes shared lanes, and offers them on a Unix socket."""

from collections.abc import Sequence
from typing import cast

from afdserve.backends.base import Backend
from afdserve.backends.cpu import host
from afdserve.exchange.control.lane_messages import Attached
from afdserve.exchange.control.messages import Welcome
from afdserve.exchange.lane.base import Lane, LaneContext, SharedLane
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.host import HostLane
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.transports.base import AttentionEnd
from afdserve.exchange.transports.connection import Connection, Unusable
from afdserve.exchange.transports.local.descriptors import describe


class SharedLaneEnd(AttentionEnd):
    """For any transport whose connection leads to a process that can map the lanes."""

    def open_lane(self, context: LaneContext, number: int, slots: int, home: Backend) -> Lane:
        memory = LaneMemory.allocate(context.identity, context.capacity, slots, home)
        if not context.backend.graphs:
            return HostLane(context, memory)
        from afdserve.exchange.lane.stream import StreamLane

        return StreamLane(context, memory)

    def attach(self, connection: Connection, lanes: Sequence[Lane]) -> Attached:
        reply = connection.offer(*describe(cast(Sequence[SharedLane], lanes), connection.slot))
        assert connection.channel is not None
        connection.doorbell = Doorbell(connection.channel.descriptors(1)[0])
        return reply


class End(SharedLaneEnd):
    def reach(self, connection: Connection, welcome: Welcome) -> None:
        try:
            connection.dial(welcome.local_address)
        except OSError as error:
            raise Unusable(
                f"the local connector needs the same host, network namespace and user ({error}). "
                "Use the auto or network connector"
            ) from None

    def lane_home(self, welcome: Welcome) -> Backend:
        """Unlike devices meet in pinned host memory."""
        return self.backend if welcome.backend == self.backend.name else host()
