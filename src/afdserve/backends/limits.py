"""How much host memory and processor time this process could ever have, within its container."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
UNLIMITED = ("max", "-1")


def _limits(controller: str, version_2: list[str], version_1: list[str]) -> Iterator[list[int]]:
    """The numbers in the named files, for each enclosing cgroup that sets a limit."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, names = (CGROUPS / controller, version_1) if controllers else (CGROUPS, version_2)
        own = Path(group.lstrip("/"))
        for folder in (root / x for x in (own, *own.parents)):
            if (folder / names[0]).exists():
                words = [word for name in names for word in (folder / name).read_text().split()]
                if words[0] not in UNLIMITED:
                    yield list(map(int, words))


def memory_quota() -> int:
    """The machine's memory, or a lower limit of any enclosing cgroup."""
    limits = [limit for (limit,) in _limits("memory", ["memory.max"], ["memory.limit_in_bytes"])]
    return min([psutil.virtual_memory().total, *limits])


def host_memory_limit() -> int:
    """With all swap."""
    return memory_quota() + psutil.swap_memory().total


def cpu_quota() -> float | None:
    """In cores. A process that uses more is stopped, all its threads at once, for a while."""
    limits = _limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min((quota / period for quota, period in limits), default=None)


def usable_cores() -> int:
    """How many threads can run without pause."""
    cores = len(os.sched_getaffinity(0))
    return max(min(cores, int(cpu_quota() or cores)), 1)
