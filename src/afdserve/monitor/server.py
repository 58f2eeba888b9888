"""The state of one attention server, as its own ranks know it."""

import contextlib

from afdserve.attention.report import ask_own_ranks
from afdserve.config import AfdConfig
from afdserve.monitor.status import Status, read_status


def _by_hearsay(config: AfdConfig, server: str) -> Status:
    return read_status(config).of_server(server)


def server_status(config: AfdConfig, server: str) -> Status:
    """The FFN ranks are asked instead if the ranks are on other hosts, or one is frozen."""
    with contextlib.suppress(OSError):
        if entries := ask_own_ranks(server):
            return Status(entries)
    return _by_hearsay(config, server)


def cause_of_unreadiness(config: AfdConfig, server: str) -> str:
    """Empty while the server can reach every shard."""
    try:
        entries = ask_own_ranks(server)
    except OSError as error:
        return f"An attention rank does not answer ({error})."
    if starting := [entry["rank"] for entry in entries if entry["state"] != "ready"]:
        return f"Attention rank {starting[0]} is starting."
    return " ".join((Status(entries) if entries else _by_hearsay(config, server)).explain())
