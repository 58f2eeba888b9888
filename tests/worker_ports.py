"""Keeps pytest-xdist's workers apart: a port that one found free stays free until it binds it."""

import os

from afdserve import ports

SHARES = 8


def keep_to_own_ports():
    """A run without workers has a share too, since `make check` starts one beside them."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw-1").removeprefix("gw")) + 1
    ports.BLOCK_STARTS = ports.BLOCK_STARTS[worker % SHARES :: SHARES]
