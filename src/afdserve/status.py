"""The state of a deployment, as its FFN ranks know it. There is no other place to ask."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from afdserve.config import AfdConfig
from afdserve.errors import AfdError
from afdserve.exchange.handshake import HANDSHAKE_TIMEOUT_S, dial
from afdserve.exchange.messages import Report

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


def read_status(config: AfdConfig) -> Status:
    """Without `ffn_endpoints`, ranks are looked for on consecutive ports."""
    with ThreadPoolExecutor(16) as pool:

        def ask(ranks: range) -> list[list[Entry]]:
            return list(pool.map(lambda rank: ask_rank(config, rank), ranks))

        replies = ask(range(len(config.endpoints())))
        while not config.ffn_endpoints:
            # Rank 0 may be the one that is down, so look one port further than any rank says.
            total = max(reply[0].get("ffn_ranks") or 0 for reply in replies)
            if total > len(replies):
                replies += ask(range(len(replies), total))
            elif not total and len(replies) == 1 and config.port < 65535:
                neighbour = ask_rank(config, 1)
                if neighbour[0]["state"] == "down" or neighbour[0]["rank"] != 1:
                    break
                replies.append(neighbour)
            else:
                break
    attention: dict[tuple[int, str, int], Entry] = {}
    for entry in (entry for reply in replies for entry in reply[1:]):
        key = (entry["rank"], entry["host"], entry["pid"])
        if key not in attention or entry["steps"] >= attention[key]["steps"]:
            attention[key] = entry
    return Status([attention[key] for key in sorted(attention)] + [reply[0] for reply in replies])
