"""Every way to serve a model on N GPUs, each at the largest batch that memory and latency allow."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from afdserve.config import MAX_FFN_RANKS
from afdserve.plan.costs import Costs
from afdserve.plan.layouts import Part, Plan
from afdserve.plan.load import BOTH, DECODE, PREFILL, Load, Run
from afdserve.plan.offload import Host, InHostMemory, Offloaded, Resident
from afdserve.plan.phases import apart, on_one_pool
from afdserve.plan.plain import plain_servers
from afdserve.plan.server import Server
from afdserve.plan.split import Pool, Split
from afdserve.vllm_plugin.compat import has_runner_v1

TP_SIZES = (1, 2, 4, 8)
MOST_GPUS_WITH_HOST_MEMORY = 2
HOST_BATCHES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
ALL_SHARD_COUNTS = 32
"""Past this many FFN ranks, only the counts that shrink a shard or fill hosts are tried."""


def _fastest(runs: Iterable[Run | None]) -> list[Run]:
    return sorted(filter(None, runs), key=lambda run: run.rate)[-1:]


class Search(NamedTuple):
    costs: Costs
    gpus: int
    load: Load
    host: Host
    ffn_costs: Costs | None = None
    """Where the FFN ranks have cards of another kind, and so hosts of their own."""

    def _groups(self, costs: Costs, *, fill: bool) -> list[int]:
        """Sizes whose copies straddle no host. With `fill`, the copies use every GPU."""
        host = min(costs.gpus_per_host, self.gpus)
        aligned = (x for x in range(1, self.gpus) if host % x == 0 or x % host == 0)
        return [x for x in aligned if not fill or self.gpus % x == 0] + [self.gpus]

    def _tp_sizes(self, costs: Costs, ranks: int) -> list[int]:
        host = costs.gpus_per_host
        return [
            tp
            for tp in TP_SIZES
            if ranks % tp == costs.shape.heads % tp == 0 and (ranks <= host or host % tp == 0)
        ]

    def _plain_servers(self, costs: Costs, group: int, phase: str) -> Iterator[Server]:
        for tp in self._tp_sizes(costs, group):
            yield from plain_servers(costs, tp, group // tp, decodes=phase != PREFILL)

    def plain(self, costs: Costs) -> Iterator[Plan]:
        """On cards of one kind: copies of one server, or servers for each phase."""
        load = self.load
        for group in self._groups(costs, fill=True):
            runs = filter(None, map(load.run, self._plain_servers(costs, group, load.phase)))
            ranked = sorted(runs, key=lambda run: run.rate)
            for run in {(run.server.tp, run.server.stages): run for run in ranked}.values():
                yield Plan(run.server.name, (Part(run),), run.rate, self.gpus // group)
        if load.phase == BOTH:
            sizes = self._groups(costs, fill=False)
            prefills, decodes = (
                [x for n in sizes for x in _fastest(map(way, self._plain_servers(costs, n, phase)))]
                for way, phase in ((load.prefill, PREFILL), (load.decode, DECODE))
            )
            yield from sorted(apart(load, self.gpus, prefills, decodes), key=lambda x: x.rate)[-1:]
        yield from self._in_host_memory(costs, Offloaded)

    def _pools(self, group: int) -> Iterator[Pool]:
        costs, experts = self.ffn_costs or self.costs, self.costs.shape.experts
        is_far = self.ffn_costs is not None or group > costs.gpus_per_host
        for ranks in range(1, min(group - 1, experts, MAX_FFN_RANKS) + 1):
            shrinks = ranks <= ALL_SHARD_COUNTS or -(-experts // ranks) < -(-experts // (ranks - 1))
            pool = Pool(costs, ranks, group - ranks, is_far)
            if (shrinks or ranks % TP_SIZES[-1] == 0) and costs.spare_bytes(pool.expert_bytes) > 0:
                yield pool

    def _on_pool(self, pool: Pool) -> Iterator[Plan]:
        costs, load, shape = self.costs, self.load, self.costs.shape
        # The newer GPU runner cannot split such a model's steps at all.
        may_overlap = not shape.is_cut_whole or (load.phase == DECODE and has_runner_v1())
        for tp in self._tp_sizes(costs, pool.senders):
            for dbo in (False, True)[: 1 + may_overlap]:
                whole = Split(costs, tp, pool.senders // tp, dbo, pool=pool)
                servers = [whole, *[replace(whole, is_async=True)] * (load.phase == PREFILL)]
                for run in filter(None, map(load.run, servers)):
                    yield Plan(run.server.name, (Part(run),), run.rate)
                if load.phase == BOTH:
                    yield from on_one_pool(load, whole)

    def split(self) -> Iterator[Plan]:
        """The best plan of each kind for each pool, with and without overlap."""
        best: dict[tuple[int, int, int, bool], Plan] = {}
        for group in self._groups(self.costs, fill=True):
            for pool in self._pools(group):
                for one in self._on_pool(pool):
                    plan = one._replace(copies=self.gpus // group)
                    kind = pool.ranks, group, len(plan.parts), plan.parts[0].run.server.dbo
                    best[kind] = max(best.get(kind, plan), plan, key=lambda x: x.rate)
        yield from best.values()
        yield from self._in_host_memory(self.costs, Resident)

    def _in_host_memory(self, costs: Costs, kind: type[InHostMemory]) -> Iterator[Plan]:
        """The cache and the experts compete for the card, so the largest batch may lose."""
        if self.gpus > MOST_GPUS_WITH_HOST_MEMORY or self.ffn_costs:
            return
        servers = (
            kind.filling(costs, tp, self.gpus // tp, self.host, requests)
            for tp in self._tp_sizes(costs, self.gpus)
            for requests in HOST_BATCHES
        )
        for run in _fastest(map(self.load.run, filter(None, servers))):
            yield Plan(run.server.name, (Part(run),), run.rate)

    def least_tpot_s(self, *, is_afd: bool) -> float:
        """Of a single request, on the quickest layout of one kind."""
        alone = self._replace(load=self.load._replace(tpot_s=1e6, max_batch=1))
        plans = alone.split() if is_afd else alone.plain(self.costs)
        return min((plan.parts[0].run.step.seconds for plan in plans), default=math.inf)
