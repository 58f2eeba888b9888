"""The attention rank's end of `local`: it makes shared lanes, and offers them on a Unix socket."""

import threading
from collections.abc import Sequence
from typing import cast

from afdserve.backends.base import Backend
from afdserve.backends.cpu import host
from afdserve.config import AfdConfig
from afdserve.exchange.control.lane_messages import Attached
from afdserve.exchange.control.messages import Identity, Welcome
from afdserve.exchange.lane.base import Lane, LaneContext, SharedLane
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.host import HostLane
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.transports.base import AttentionEnd
from afdserve.exchange.transports.connection import Connection, Unusable
from afdserve.exchange.transports.local.descriptors import describe
from afdserve.exchange.transports.local.peer_writes import PeerWriteTest
from afdserve.logs import log


class SharedLaneEnd(AttentionEnd):
    """For any transport whose connection leads to a process that can map the lanes."""

    def open_lane(self, context: LaneContext, number: int, slots: int, home: Backend) -> Lane:
        memory = LaneMemory.allocate(
            context.identity,
            context.capacity,
            slots,
            home,
            context.common,
            fp8_rows=context.fp8_rows,
        )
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
    peer_maps_lanes = True

    def __init__(self, name: str, config: AfdConfig, identity: Identity, backend: Backend) -> None:
        super().__init__(name, config, identity, backend)
        self._problems: dict[str, str | None] = {backend.uuid: None}
        """For each GPU that was tested, why it cannot serve lanes on ours. One that passed is not
        tested again: a call to the driver could wait for the stream that waits for its rank."""
        self._test: PeerWriteTest | None = None
        self._lock = threading.Lock()
        self._home: Backend | None = None

    def _peer_write_test(self) -> PeerWriteTest:
        with self._lock:
            self._test = self._test or PeerWriteTest(self.backend)
            return self._test

    def _problem(self, welcome: Welcome) -> str | None:
        if welcome.backend != self.backend.name:
            return "it is on another kind of device"
        return self._problems.get(welcome.device_id, "its GPU has not been tested")

    def reach(self, connection: Connection, welcome: Welcome) -> None:
        try:
            connection.dial(welcome.local_address)
        except OSError as error:
            raise Unusable(
                f"the local connector needs the same host, network namespace and user ({error}). "
                "Use the auto or network connector"
            ) from None
        alike = welcome.backend == self.backend.name
        if alike and self._problem(welcome) and self._home is not host():
            problem = self._problems[welcome.device_id] = self._peer_write_test().problem(
                connection
            )
            if problem and self._home is None:
                log.warning("Lanes stay in host memory because of %s: %s.", connection, problem)

    def lane_home(self, welcome: Welcome) -> Backend:
        """Devices that cannot reach each other's memory meet in pinned host memory."""
        return host() if self._problem(welcome) else self.backend

    def open_lane(self, context: LaneContext, number: int, slots: int, home: Backend) -> Lane:
        self._home = home
        if home is not host():
            self._peer_write_test()  # For FFN ranks that come later.
        return super().open_lane(context, number, slots, home)

    def attach(self, connection: Connection, lanes: Sequence[Lane]) -> Attached:
        assert connection.welcome is not None
        if connection.slot in lanes[0].context.common:
            raise Unusable("its slot was laid out for a rank on another host")
        if self._home is not host() and (problem := self._problem(connection.welcome)):
            raise Unusable(f"the lanes are already in GPU memory, and {problem}")
        return super().attach(connection, lanes)
