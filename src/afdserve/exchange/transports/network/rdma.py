"""Which RDMA devices this process can use. Importing it loads neither torch nor NIXL."""

import os
from pathlib import Path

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


def usable() -> bool:
    return None in devices().values()
