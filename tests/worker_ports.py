"""Keeps pytest-xdist's workers apart: a port that one found free stays free until it binds it."""

import os

from afdserve import ports


def keep_to_own_ports():
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    ports.BLOCK_STARTS = ports.BLOCK_STARTS[worker % workers :: workers]
