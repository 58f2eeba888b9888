"""How a request travels. Each transport is a folder with an attention end and an FFN end.

Other code asks a transport what it can do, never what it is called. Importing this loads no torch.
"""

import importlib
import platform
from typing import TYPE_CHECKING, NamedTuple

from afdserve.config import AfdConfig
from afdserve.errors import ConfigError

if TYPE_CHECKING:
    from afdserve.backends.base import Backend
    from afdserve.exchange.control.messages import Identity
    from afdserve.exchange.lane.remote import RankContext
    from afdserve.exchange.transports.base import AttentionEnd, FfnEnd


class Transport(NamedTuple):
    name: str
    shares_lanes: bool
    """Whether a request waits in memory that other processes map, rather than being sent by the
    forward pass over process groups. It then outlives its FFN rank, and a graph can hold it."""

    def attention_end(
        self, config: AfdConfig, identity: "Identity", backend: "Backend"
    ) -> "AttentionEnd":
        module = importlib.import_module(f"{__name__}.{self.name}.attention_end")
        end: AttentionEnd = module.End(self.name, config, identity, backend)
        return end

    def ffn_end(self, context: "RankContext") -> "FfnEnd":
        end: FfnEnd = importlib.import_module(f"{__name__}.{self.name}.ffn_end").End(context)
        return end


LOCAL = Transport("local", shares_lanes=True)
NETWORK = Transport("network", shares_lanes=True)
COLLECTIVE = Transport("collective", shares_lanes=False)
ALL = (LOCAL, NETWORK, COLLECTIVE)


def keeps_store_order() -> bool:
    """Shared lanes have no fences. Only x86-64 then shows no stamp before the rows it announces."""
    return platform.machine() == "x86_64"


def transports_of(config: AfdConfig) -> tuple[Transport, ...]:
    """Those that a link tries, in order. They agree on `shares_lanes`."""
    connector = config.connector
    if not keeps_store_order():
        connector = without_shared_lanes(config, f"A host with {platform.machine()} processors")
    if connector == "auto":
        return LOCAL, NETWORK
    return tuple(transport for transport in ALL if transport.name == connector)


def shares_lanes(config: AfdConfig) -> bool:
    return transports_of(config)[0].shares_lanes


def without_shared_lanes(config: AfdConfig, devices: str) -> str:
    """The connector for `devices`, that cannot share lanes between processes."""
    if config.connector not in ("auto", COLLECTIVE.name):
        raise ConfigError(f"{devices} has no {config.connector} connector. Use {COLLECTIVE.name}.")
    return COLLECTIVE.name
