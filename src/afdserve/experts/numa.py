"""On a host with several NUMA nodes, each node's memory has an equal share of every matrix's rows.

Linux gives a page to the node whose core touches it first. That needs no system call that a
container forbids, and no mapping for each share. cpu/team.c hands out the work to match.
"""

import functools
import mmap
import os
from pathlib import Path

import numpy as np
import torch

NODES = Path("/sys/devices/system/node")
MOST_NODES = 64
"""As in team.c."""


@functools.cache
def nodes() -> tuple[frozenset[int], ...]:
    """The cores that this process may use, for each node that has any."""
    allowed = frozenset(os.sched_getaffinity(0))
    cores = [
        allowed & {int(core.name.removeprefix("cpu")) for core in node.glob("cpu[0-9]*")}
        for node in NODES.glob("node[0-9]*")
    ]
    return tuple(sorted(filter(None, cores), key=min)[:MOST_NODES]) or (allowed,)


def node_of_pages(size: int, matrix_bytes: int, count: int) -> np.ndarray:
    """For each page of so many bytes of matrices, which of `count` nodes reads its middle."""
    middles = np.arange(0, size, mmap.PAGESIZE) + mmap.PAGESIZE // 2
    return middles % matrix_bytes * count // matrix_bytes


def spread(data: torch.Tensor, matrix_bytes: int) -> None:
    """Places `data`, which is bytes from a page's start that nothing has touched yet."""
    if len(nodes()) == 1:
        return
    pages, before = data.numpy()[:: mmap.PAGESIZE], os.sched_getaffinity(0)
    owners = node_of_pages(len(data), matrix_bytes, len(nodes()))
    try:
        for node, cores in enumerate(nodes()):
            os.sched_setaffinity(0, cores)  # Of this thread alone. torch would write on others.
            pages[owners == node] = 0
    finally:
        os.sched_setaffinity(0, before)
