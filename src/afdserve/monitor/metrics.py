"""Prometheus metrics, made from status entries at each scrape, so no step pays for them."""

import itertools
from collections.abc import Callable, Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from afdserve.exchange.control.messages import BATCH_TOKEN_BOUNDS
from afdserve.monitor.status import Entry, Status

FFN_COUNTERS = {
    "requests": "Requests answered.",
    "compute_seconds": "Time during which the experts were computing.",
    "answer_seconds": "Time from seeing a request to answering it, summed over requests.",
    "attention_seconds": "Time from an answer to the step's next request, summed over requests.",
    "waits": "Batches that sync mode held back for another lane.",
    "wait_timeouts": "Held batches that went without a lane they waited for.",
    "wait_seconds": "Time for which batches were held.",
}
FFN_GAUGES = {
    "lanes": "Lanes attached.",
    "lane_bytes": "Memory of the attached lanes, which counts against max_lane_mib.",
    "resting_bytes": "Memory of departed lanes that is not free yet, which counts too.",
}
TENANT_COUNTERS = {
    "requests": "Requests answered for a tenant.",
    "tokens": "Tokens computed for a tenant, over all layers.",
    "compute_seconds": "A tenant's share, by tokens, of the time for which the experts computed.",
    "answer_seconds": "Time from seeing a tenant's request to answering it, summed over requests.",
}
LABELS = {
    "ffn": ["rank", "shard"],
    "ffn_tenant": ["rank", "tenant"],
    "attention": ["rank", "server", "tenant"],
}
ATTENTION_COUNTERS = {
    "steps": "Forward passes.",
    "graph_steps": "Steps that replayed a graph.",
    "split_steps": "Steps run as two micro-batches.",
    "split_graph_steps": "Steps run as two micro-batches in a graph.",
    "resident_picks": "Picks whose expert was already on the attention device.",
    "fetched_picks": "Picks whose expert was copied to the attention device for that step.",
    "sent_picks": "Picks that a shard computed.",
    "failovers": "Unanswered requests whose FFN rank was lost.",
    "answer_seconds": "Time that requests spent with the slowest FFN rank.",
}


def _families(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    role: str,
    fields: dict[str, str],
    entries: list[Entry],
) -> Iterator[Metric]:
    labels = LABELS[role]
    for field, text in fields.items():
        family = kind(f"afd_{role}_{field}", text, labels=labels)
        for entry in entries:
            family.add_metric([str(entry[label]) for label in labels], entry[field])
        yield family


def ffn_metrics(status: Status) -> Iterator[Metric]:
    """What an FFN rank exports, or a host for each of its FFN ranks."""
    up = GaugeMetricFamily("afd_ffn_ready", "1 while the rank serves.", labels=["rank"])
    for entry in status.of("ffn"):
        up.add_metric([str(entry["rank"])], entry["state"] == "ready")
    yield up
    live = [entry for entry in status.of("ffn") if entry["state"] != "down"]
    yield from _families(CounterMetricFamily, "ffn", FFN_COUNTERS, live)
    yield from _families(GaugeMetricFamily, "ffn", FFN_GAUGES, live)
    tenants = [
        {"rank": entry["rank"], "tenant": name, **usage}
        for entry in live
        for name, usage in entry["tenants"].items()
    ]
    yield from _families(CounterMetricFamily, "ffn_tenant", TENANT_COUNTERS, tenants)
    sizes = HistogramMetricFamily("afd_ffn_batch_tokens", "Batch sizes.", labels=["rank", "shard"])
    load = CounterMetricFamily(
        "afd_ffn_expert_tokens", "Tokens for an expert, over all layers.", labels=["rank", "expert"]
    )
    for entry in live:
        counts = list(itertools.accumulate(entry["batch_sizes"]))
        buckets = [*zip(map(str, BATCH_TOKEN_BOUNDS), counts, strict=True), ("+Inf", counts[-1])]
        sizes.add_metric([str(entry["rank"]), str(entry["shard"])], buckets, entry["tokens"])
        for expert, tokens in entry["expert_load"].items():
            load.add_metric([str(entry["rank"]), expert], tokens)
    yield from (sizes, load)
    peers = status.of("attention")
    yield GaugeMetricFamily("afd_ffn_peers", "Attention ranks connected.", len(peers))
    failovers = sum(entry["failovers"] for entry in peers)
    yield GaugeMetricFamily("afd_ffn_peer_failovers", "Failovers of those ranks so far.", failovers)


def attention_metrics(status: Status, server: str) -> Iterator[Metric]:
    """What one attention server adds to vLLM's metrics."""
    own = status.of_server(server)
    yield from _families(CounterMetricFamily, "attention", ATTENTION_COUNTERS, own.of("attention"))
    text = "Shards that this server cannot reach. Requests wait while this is above 0."
    yield GaugeMetricFamily("afd_attention_unserved_shards", text, len(own.unserved_shards))


class Scrape(Collector):
    def __init__(self, metrics: Callable[[], Iterator[Metric]]) -> None:
        self._metrics = metrics

    def describe(self) -> list[Metric]:
        """Without this, registering would scrape."""
        return []

    def collect(self) -> Iterator[Metric]:
        return self._metrics()
