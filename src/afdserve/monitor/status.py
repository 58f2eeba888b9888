"""The state of a deployment, as its FFN ranks know it."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from afdserve.attention.addresses import resolve
from afdserve.config import AfdConfig, Endpoint
from afdserve.errors import AfdError
from afdserve.exchange.control.fields import printable
from afdserve.exchange.control.handshake import HANDSHAKE_TIMEOUT_S, dial
from afdserve.exchange.control.messages import BATCH_TOKEN_BOUNDS as BATCH_TOKEN_BOUNDS
from afdserve.exchange.control.messages import SERVER_ID as SERVER_ID
from afdserve.exchange.control.messages import Report

STATUS_VERSION = 1
MAX_WITNESSES = 3
Entry = dict[str, Any]


class Status(NamedTuple):
    ranks: list[Entry]

    def of(self, role: str) -> list[Entry]:
        return [entry for entry in self.ranks if entry["role"] == role]

    @property
    def unserved_shards(self) -> list[int]:
        """Those with no ready FFN rank, and those that a ready attention rank cannot use."""
        return sorted(self.problems())

    def problems(self) -> dict[int, list[str]]:
        """For each shard that is not served, what attention ranks say of it."""
        ffn = self.of("ffn")
        shards = max((entry["shards"] or 1 for entry in ffn), default=0)
        served = {entry["shard"] for entry in ffn if entry["state"] == "ready"}
        found: dict[int, list[str]] = {shard: [] for shard in range(shards) if shard not in served}
        for entry in self.of("attention"):
            for lack in entry["unserved"] if entry["state"] == "ready" else ():
                who = f"Attention rank {entry['rank']} of {entry['tenant']!r}"
                found.setdefault(lack["shard"], []).append(f"{who} cannot use {lack['problem']}.")
        return found

    def explain(self) -> list[str]:
        """A line for each shard that is not served."""
        return [
            printable(" ".join([f"Shard {shard} is not served.", *said[:MAX_WITNESSES]]))
            for shard, said in sorted(self.problems().items())
        ]

    def of_server(self, server: str) -> "Status":
        """Without the attention ranks of other servers."""
        return Status([entry for entry in self.ranks if entry.get("server", server) == server])

    def as_json(self) -> dict[str, Any]:
        return {"version": STATUS_VERSION, "ranks": self.ranks}


def ask_rank(config: AfdConfig, rank: int) -> list[Entry]:
    """The FFN rank's entry, then those of its attention ranks."""
    return _ask(config.endpoint(rank), rank)


def _ask(endpoint: Endpoint, rank: int) -> list[Entry]:
    try:
        channel, _ = dial(endpoint)
        try:
            own, *callers = channel.expect(Report, HANDSHAKE_TIMEOUT_S).ranks
        finally:
            channel.close()
    except (OSError, AfdError) as error:
        own, callers = {
            "role": "ffn", "rank": rank, "host": endpoint.host, "pid": None, "state": "down",
            "shard": None, "shards": None, "mode": None, "requests": 0, "batches": 0, "tokens": 0,
            "problem": getattr(error, "strerror", None) or str(error),
        }, []  # fmt: skip
    return [{**own, "endpoint": str(endpoint)}, *callers]


def ask_ranks(config: AfdConfig, ranks: Iterable[int]) -> list[list[Entry]]:
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda rank: ask_rank(config, rank), ranks))


def _ask_replicas(config: AfdConfig, ranks: Iterable[int]) -> list[list[Entry]]:
    """A name with several addresses gives a reply for each."""
    listed = {rank: config.endpoint(rank) for rank in ranks}
    with ThreadPoolExecutor(16) as pool:
        asked = [
            (listed[rank]._replace(host=host), rank)
            for rank, hosts in zip(listed, pool.map(resolve, listed.values()), strict=True)
            for host in (hosts if hosts[1:] else [listed[rank].host])
        ]
        return list(pool.map(lambda whom: _ask(*whom), asked))


def read_status(config: AfdConfig) -> Status:
    """Without `ffn_endpoints`, the ranks are on consecutive ports, and say how many they are."""
    replies = _ask_replicas(config, range(asked := len(config.endpoints())))
    if not config.ffn_endpoints:
        if len(replies) == 1 and replies[0][0]["state"] == "down" and config.port < 65535:
            neighbour = ask_rank(config, 1)
            if neighbour[0]["state"] != "down" and neighbour[0]["rank"] == 1:
                replies, asked = [*replies, neighbour], 2
        total = max(reply[0].get("ffn_ranks", 0) for reply in replies)
        replies += _ask_replicas(config, range(asked, total))
    return merge(replies)


def merge(replies: list[list[Entry]]) -> Status:
    """An attention rank appears once, as last heard of."""
    heard = sorted((x for reply in replies for x in reply[1:]), key=lambda x: x["uptime_seconds"])
    attention = {(x["rank"], x["host"], x["pid"], x["server"]): x for x in heard}
    return Status([attention[key] for key in sorted(attention)] + [reply[0] for reply in replies])
