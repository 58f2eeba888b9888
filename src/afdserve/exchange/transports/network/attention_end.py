"""The attention rank's end of `network`: it offers shared lanes to its relay, as `local` would."""

from collections.abc import Sequence

from afdserve.backends.base import Backend
from afdserve.config import AfdConfig
from afdserve.exchange.control.lane_messages import Attached
from afdserve.exchange.control.messages import Identity, Welcome
from afdserve.exchange.lane.base import Lane
from afdserve.exchange.transports.connection import Connection
from afdserve.exchange.transports.local.attention_end import SharedLaneEnd
from afdserve.exchange.transports.network.nixl_agent import memory_for
from afdserve.exchange.transports.network.relay import Job, Relay


class End(SharedLaneEnd):
    def __init__(self, name: str, config: AfdConfig, identity: Identity, backend: Backend) -> None:
        super().__init__(name, config, identity, backend)
        self.relay = Relay()
        self._settings = config.connector_extra_config

    def lane_home(self, welcome: Welcome) -> Backend:
        """NIXL moves exact rows straight from the lane. FP8 rows are best packed on the device."""
        return self.backend if self._settings.network_fp8 else memory_for(self.backend)

    def attach(self, connection: Connection, lanes: Sequence[Lane]) -> Attached:
        welcome, settings = connection.welcome, self._settings
        assert welcome is not None and connection.channel is not None
        job = Job(
            self.identity, welcome.shard, welcome.follows_skips, str(self.backend.device),
            settings.network_interface, settings.network_fp8,
        )  # fmt: skip
        connection.channel = self.relay.adopt(connection.channel, job)
        return super().attach(connection, lanes)

    def close(self) -> None:
        self.relay.close()
