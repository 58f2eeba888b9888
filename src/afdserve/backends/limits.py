"""How much host memory this process could ever have, within its container."""

from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller, for versions 2 and 1 of cgroups."""


def host_memory_limit() -> int:
    """The machine's memory, or a lower limit of any enclosing cgroup; and then all swap."""
    limits = [psutil.virtual_memory().total]
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller in LIMIT_FILES:
            own = Path(group.lstrip("/"))
            files = [
                CGROUPS / controller / x / LIMIT_FILES[controller] for x in (own, *own.parents)
            ]
            values = [file.read_text().strip() for file in files if file.exists()]
            limits += [int(value) for value in values if value != "max"]
    return min(limits) + psutil.swap_memory().total
