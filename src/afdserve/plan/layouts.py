"""Every way to serve a model on N GPUs, each at the largest batch that memory and latency allow."""

import bisect
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from afdserve.config import MAX_FFN_RANKS
from afdserve.plan.costs import GIB, Costs

TP_SIZES = (1, 2, 4, 8)
Step = Callable[[int], tuple[float, str]]
"""An engine's batch -> the seconds of a step, and what takes most of them."""


class Layout(NamedTuple):
    name: str
    flags: str
    attention: int
    ffn: int
    """0 for plain vLLM."""
    dbo: bool
    batch: int
    """Requests on one engine."""
    tpot_ms: float
    tokens_per_gpu_s: float
    attention_gib: float
    """Weights and cache of one rank; for plain vLLM its experts too."""
    ffn_gib: float
    bottleneck: str
    batch_limit: str
    servers: int = 1
    """How many are started with `flags`."""


class Search(NamedTuple):
    costs: Costs
    gpus: int
    tpot_s: float

    def _fill(
        self, name: str, flags: str, on_gpus: Step, tp: int, weights: float, ffn: int, dbo: bool
    ) -> Iterator[Layout]:
        costs, least = self.costs, 1 + dbo

        def step(batch: int) -> tuple[float, str]:
            return max(on_gpus(batch), (costs.host_s(batch), "host"))

        fits = int(costs.spare_bytes(weights) // costs.request_bytes(tp))
        batch = bisect.bisect(range(1, fits + 1), self.tpot_s, key=lambda size: step(size)[0])
        if batch >= least:
            (seconds, bottleneck), attention = step(batch), self.gpus - ffn
            experts = costs.expert_bytes(math.ceil(costs.shape.experts / ffn)) if ffn else 0
            yield Layout(
                name, flags, attention, ffn, dbo, batch, 1e3 * seconds,
                batch * attention / tp / seconds / self.gpus,
                (weights + batch * costs.request_bytes(tp)) / GIB, experts / GIB,
                bottleneck, "memory" if batch == fits else "latency",
            )  # fmt: skip

    def _tp_sizes(self, ranks: int) -> list[int]:
        most, heads = self.costs.gpus_per_host, self.costs.shape.heads
        return [tp for tp in TP_SIZES if tp <= most and ranks % tp == 0 and heads % tp == 0]

    def plain(self) -> list[Layout]:
        """Copies of one server, whose experts are spread over its `group` of GPUs. Best first."""
        groups = [size for size in range(1, self.gpus + 1) if self.gpus % size == 0]
        return _best_first(
            layout
            for group in groups
            if group <= self.costs.shape.experts
            for tp in self._tp_sizes(group)
            for layout in self._plain(group, tp)
        )

    def _plain(self, group: int, tp: int) -> Iterator[Layout]:
        costs, shape, engines = self.costs, self.costs.shape, group // tp
        held = shape.experts / group if engines == 1 else math.ceil(shape.experts / group)

        def step(batch: int) -> tuple[float, str]:
            rows = batch / tp * (group - 1) * costs.share_needing(group)
            return _in_turn(
                attention=costs.attention_s(batch, tp),
                experts=shape.expert_layers * costs.experts_s(batch * engines, held, plain=True),
                links=shape.expert_layers * 2 * costs.transfer_s(rows, group) * (engines > 1),
            )

        name = f"{self.gpus // group} x vLLM, TP {tp}" + f", DP {engines} with EP" * (engines > 1)
        flags = f"--tensor-parallel-size {tp}"
        flags += f" --data-parallel-size {engines} --enable-expert-parallel" * (engines > 1)
        weights = costs.dense_bytes(tp) + costs.expert_bytes(held)
        for layout in self._fill(name, flags, step, tp, weights, 0, False):
            yield layout._replace(servers=self.gpus // group)

    def split(self) -> list[Layout]:
        """The best layout for each A:F ratio, with and without overlap. Best first."""
        costs, layouts = self.costs, []
        for ffn in range(1, min(self.gpus - 1, costs.shape.experts, MAX_FFN_RANKS) + 1):
            if costs.spare_bytes(costs.expert_bytes(math.ceil(costs.shape.experts / ffn))) < 0:
                continue
            for dbo in (False, True):
                sizes = self._tp_sizes(self.gpus - ffn)
                layouts += _best_first(x for tp in sizes for x in self._split(ffn, tp, dbo))[:1]
        return _best_first(iter(layouts))

    def _split(self, ffn: int, tp: int, dbo: bool) -> Iterator[Layout]:
        costs, shape, attention = self.costs, self.costs.shape, self.gpus - ffn
        held, halves = math.ceil(shape.experts / ffn), 1 + dbo

        def step(batch: int) -> tuple[float, str]:
            tokens = batch / halves * attention / tp
            rows = tokens * costs.share_needing(ffn) * max(1, ffn / attention)
            on_the_way = 2 * costs.transfer_s(rows, self.gpus) + costs.tuning.turnaround_s
            parts = {
                "attention": costs.attention_rank_s(batch / halves, tp),
                "experts": shape.expert_layers * costs.ffn_rank_s(tokens, held),
                "links": shape.expert_layers * on_the_way,
            }
            seconds, largest = _in_turn(**parts)
            # Two halves overlap each other, but each must still pass through its own parts.
            return max(seconds, halves * parts["attention"], halves * parts["experts"]), largest

        name = f"{attention}A{ffn}F" + f", TP {tp}" * (tp > 1) + ", DBO" * dbo
        flags = f"--attention {attention} --ffn {ffn}"
        flags += f" --tensor-parallel-size {tp}" * (tp > 1) + " --enable-dbo" * dbo
        return self._fill(name, flags, step, tp, costs.dense_bytes(tp), ffn, dbo)


def _in_turn(**parts: float) -> tuple[float, str]:
    return sum(parts.values()), max(parts, key=lambda name: parts[name])


def _best_first(layouts: Iterator[Layout]) -> list[Layout]:
    return sorted(layouts, key=lambda layout: -layout.tokens_per_gpu_s)
