"""What checked settings are made of, with their defaults and limits."""

from typing import NamedTuple

import msgspec

from afdserve.errors import ConfigError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 1239
DEFAULT_API_PORT = 8000
"""vLLM's."""
MAX_FFN_RANKS = 128
MAX_LANE_TOKENS = 8192
MAX_NAME = 256
ALL_LAYERS = 1 << 16
"""What `resident_layers` is for "all"."""
CPU = "cpu"
GIB = 1 << 30

Device = int | str
"""An index among the visible accelerators, or `CPU`."""


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Room(NamedTuple):
    """For resident experts: a share of them, or a size. With neither there is none, or `auto`."""

    share: float = 0.0
    bytes: int = 0
    is_auto: bool = False

    def __str__(self) -> str:
        size = f"{self.bytes / 2**30:.3g}G" if self.bytes else f"{100 * self.share:g}%"
        return "auto" if self.is_auto else size

    @property
    def is_given(self) -> bool:
        return bool(self.share or self.bytes)


class ConnectorSettings(msgspec.Struct, frozen=True, kw_only=True):
    lane_tokens: int = 4096
    sync_wait_ms: float | None = None
    peer_timeout_s: float = 10.0
    network_interface: str | None = None
    network_fp8: bool = False
    max_lanes: int = 256
    max_lane_mib: int = 8192
    network_backend: str = "auto"
    piece_tokens: int | None = None
    spare_replicas: int = 4
    fp8_rows: bool = True


class AfdConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Checked settings. A count is None where the user left it to be worked out."""

    role: str = "attention"
    connector: str = "auto"
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    ffn_endpoints: tuple[Endpoint, ...] = ()
    num_attention_ranks: int | None = None
    num_ffn_ranks: int | None = None
    ffn_replicas: int = 1
    ffn_ranks: tuple[int, ...] = ()
    attention_devices: tuple[Device, ...] = ()
    ffn_devices: tuple[Device, ...] = ()
    async_mode: bool = False
    enable_dbo: bool = False
    afd_process_group_timeout_s: float = 600.0
    recovery_timeout_s: float = 600.0
    connector_extra_config: ConnectorSettings = ConnectorSettings()
    notes: tuple[str, ...] = ()
    """Warnings about the settings, for each process to log once."""
    resident_experts: Room = Room(is_auto=True)
    resident_layers: int | None = None
    tenant: str | None = None
    bind_host: str | None = None

    def endpoint(self, rank: int) -> Endpoint:
        """Where FFN rank `rank` is dialled."""
        if not self.ffn_endpoints:
            return Endpoint(self.host, self.port + rank)
        if rank >= len(self.ffn_endpoints):
            raise ConfigError(
                f"ffn_endpoints lists {len(self.ffn_endpoints)} addresses, so FFN rank {rank} "
                "has none. List one for every FFN rank."
            )
        return self.ffn_endpoints[rank]

    def bind_endpoint(self, rank: int) -> Endpoint:
        """Where FFN rank `rank` listens."""
        host, port = self.endpoint(rank)
        return Endpoint(self.bind_host or host, port)

    def shards(self) -> int:
        """For a host that starts FFN ranks: as given, or as the lists imply."""
        listed = len(self.ffn_endpoints) or len(self.ffn_devices)
        return self.num_ffn_ranks or max(listed // self.ffn_replicas, 1)

    def endpoints(self) -> list[Endpoint]:
        count = len(self.ffn_endpoints) or (self.num_ffn_ranks or 1) * self.ffn_replicas
        return [self.endpoint(rank) for rank in range(count)]
