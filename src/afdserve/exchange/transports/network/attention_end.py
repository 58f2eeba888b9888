"""The attention rank's end of `network`.

A rank that rings for each request sends exact rows over TCP itself, and its link's thread receives
the answers. Any other offers its lanes to its relay, as `local` would to an FFN rank.
"""

import threading
from collections.abc import Sequence
from typing import cast

from afdserve.backends.base import Backend
from afdserve.backends.cpu import host
from afdserve.config import AfdConfig
from afdserve.exchange.control.fields import MAX_LANES_PER_PEER
from afdserve.exchange.control.lane_messages import Attached, AttachNetwork
from afdserve.exchange.control.messages import Identity, Welcome
from afdserve.exchange.lane.base import Lane, SharedLane
from afdserve.exchange.transports.connection import Connection, Unusable
from afdserve.exchange.transports.local.attention_end import SharedLaneEnd
from afdserve.exchange.transports.network import rdma
from afdserve.exchange.transports.network.carried_lane import Carrier, Destination, SocketLane
from afdserve.exchange.transports.network.claims import Claims
from afdserve.exchange.transports.network.payload import LanePayload
from afdserve.exchange.transports.network.relay import Job, Relay


class End(SharedLaneEnd):
    def __init__(self, name: str, config: AfdConfig, identity: Identity, backend: Backend) -> None:
        super().__init__(name, config, identity, backend)
        self._settings = config.connector_extra_config
        self.relay = Relay(self._settings.peer_timeout_s)
        self._by_rdma: dict[int, bool] = {}
        """For each slot, whether this side could reach it so."""
        self._claims = [Claims() for _ in range(MAX_LANES_PER_PEER)]
        self._relays_common: bool | None = None
        """One process must carry all common slots, so the first to attach decides."""
        self._lock = threading.Lock()

    def reach(self, connection: Connection, welcome: Welcome) -> None:
        assert connection.channel is not None
        address = connection.channel.socket.getsockname()[0]
        self._by_rdma[connection.slot] = rdma.offered(address, self._settings)

    def lane_home(self, welcome: Welcome) -> Backend:
        """The device's, if the relay can work there and gains by it: for FP8, or for RDMA."""
        backend = self.backend
        by_rdma = all(self._by_rdma.values()) and backend.orders_rdma_writes
        gains = self._settings.network_fp8 or by_rdma
        return backend if gains and not backend.is_exclusive else host()

    def attach(self, connection: Connection, lanes: Sequence[Lane]) -> Attached:
        welcome, settings, shared = (
            connection.welcome,
            self._settings,
            cast(list[SharedLane], lanes),
        )
        assert welcome is not None and connection.channel is not None
        offer = AttachNetwork(
            len(lanes), shared[0].memory.tokens, settings.network_fp8,
            rdma=self._by_rdma[connection.slot], nixl=settings.network_backend == "nixl",
            fp8_rows=shared[0].memory.fp8_rows,
        )  # fmt: skip
        relayed = self.backend.graphs or offer.fp8 or offer.rdma or offer.nixl
        if connection.slot in shared[0].memory.common:
            with self._lock:
                if self._relays_common is None:
                    self._relays_common = relayed
            relayed = self._relays_common
            offer.rdma &= relayed
        if not relayed:
            to = Destination(
                connection.channel, connection.slot, welcome.shard, welcome.follows_skips,
                self._claims,
            )  # fmt: skip
            return self._carry(connection, shared, offer, to)
        if shared[0].memory.on_device and self.backend.is_exclusive:
            raise Unusable(
                "the lanes are on a GPU in exclusive-process mode, where the network relay gets "
                "no context. Start this FFN rank before the server, or run `nvidia-smi -c DEFAULT`"
            )
        job = Job(
            self.identity, welcome.shard, welcome.follows_skips, str(self.backend.device),
            settings.network_interface, offer,
        )  # fmt: skip
        with self.relay.adopting(connection.channel, job) as connection.channel:
            return super().attach(connection, lanes)

    def _carry(
        self, connection: Connection, lanes: list[SharedLane], offer: AttachNetwork, to: Destination
    ) -> Attached:
        reply = connection.offer(offer)
        carried = [
            SocketLane(number, x.memory, x.doorbell, to, LanePayload(x.memory, to.slot))
            for number, x in enumerate(lanes)
        ]
        connection.doorbell = carrier = Carrier(to.channel, carried)
        connection.on_answered = carrier.answered
        return reply

    def close(self) -> None:
        self.relay.close()
