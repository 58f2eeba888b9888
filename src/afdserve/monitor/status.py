"""The state of a deployment, as its FFN ranks know it. There is no other place to ask."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from afdserve.config import AfdConfig
from afdserve.errors import AfdError
from afdserve.exchange.control.handshake import HANDSHAKE_TIMEOUT_S, dial
from afdserve.exchange.control.messages import BATCH_TOKEN_BOUNDS as BATCH_TOKEN_BOUNDS
from afdserve.exchange.control.messages import SERVER_ID as SERVER_ID
from afdserve.exchange.control.messages import Report

STATUS_VERSION = 1
Entry = dict[str, Any]


class Status(NamedTuple):
    ranks: list[Entry]

    def of(self, role: str) -> list[Entry]:
        return [entry for entry in self.ranks if entry["role"] == role]

    @property
    def unserved_shards(self) -> list[int]:
        ffn = self.of("ffn")
        shards = max(entry["shards"] or 1 for entry in ffn)
        served = {entry["shard"] for entry in ffn if entry["state"] == "ready"}
        return [shard for shard in range(shards) if shard not in served]

    def as_json(self) -> dict[str, Any]:
        return {"version": STATUS_VERSION, "ranks": self.ranks}


def ask_rank(config: AfdConfig, rank: int) -> list[Entry]:
    """The FFN rank's entry, then those of its attention ranks."""
    endpoint = config.endpoint(rank)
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


def read_status(config: AfdConfig) -> Status:
    """Without `ffn_endpoints`, the ranks are on consecutive ports, and say how many they are."""
    replies = ask_ranks(config, range(len(config.endpoints())))
    if not config.ffn_endpoints:
        if len(replies) == 1 and replies[0][0]["state"] == "down" and config.port < 65535:
            neighbour = ask_rank(config, 1)
            if neighbour[0]["state"] != "down" and neighbour[0]["rank"] == 1:
                replies.append(neighbour)
        total = max(reply[0].get("ffn_ranks", 0) for reply in replies)
        replies += ask_ranks(config, range(len(replies), total))
    return merge(replies)


def merge(replies: list[list[Entry]]) -> Status:
    """An attention rank appears once: as last heard of, with its longest wait for any shard."""
    attention: dict[tuple[int, str, int], Entry] = {}
    for entry in (entry for reply in replies for entry in reply[1:]):
        key = (entry["rank"], entry["host"], entry["pid"])
        both = entry, attention.get(key, entry)
        waited = max(one["answer_seconds"] for one in both)
        attention[key] = {**max(both, key=lambda one: one["steps"]), "answer_seconds": waited}
    return Status([attention[key] for key in sorted(attention)] + [reply[0] for reply in replies])
