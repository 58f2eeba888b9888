"""Which RDMA devices this process can use. Importing it loads neither torch nor NIXL."""

import ipaddress
import os
from pathlib import Path

from afdserve.config import ConnectorSettings

CLASSES = Path("/sys/class")
NODES = Path("/dev/infiniband")
ACTIVE = "4:"
"""How sysfs begins the state of a port that carries traffic."""


def _problem(device: Path) -> str | None:
    names = CLASSES.glob("infiniband_verbs/uverbs*/ibdev")
    nodes = [NODES / x.parent.name for x in names if x.read_text().strip() == device.name]
    if not nodes:
        return "it has no verbs node, so the ib_uverbs module may be missing"
    try:
        os.close(os.open(nodes[0], os.O_RDWR))
    except OSError as error:
        return f"{nodes[0]} does not open ({error.strerror})"
    states = [state.read_text() for state in device.glob("ports/*/state")]
    return None if any(state.startswith(ACTIVE) for state in states) else "no port is active"


def devices() -> dict[str, str | None]:
    """Each device that sysfs lists, and why it cannot be used, or None if it can.

    A container sees all of its host's devices there, whether or not it was given any.
    """
    return {device.name: _problem(device) for device in sorted(CLASSES.glob("infiniband/*"))}


def offered(own_address: str, settings: ConnectorSettings) -> bool:
    """Whether this side can and may use RDMA for a link from `own_address`."""
    return settings.network_backend != "tcp" and carries(own_address, settings.network_interface)


def carries(own_address: str, interface: str | None) -> bool:
    """Whether NIXL would use RDMA for a link from `own_address`, given `network_interface`."""
    working = [name for name, problem in devices().items() if problem is None]
    if (chosen := interface or os.environ.get("UCX_NET_DEVICES", "all")) != "all":
        return any(name in working for name in named_devices(chosen))
    return bool(working) and not ipaddress.ip_address(own_address).is_loopback


def named_devices(interface: str) -> list[str]:
    """Of a list such as `mlx5_0:1,eth0`."""
    return [device.strip().split(":")[0] for device in interface.split(",")]
