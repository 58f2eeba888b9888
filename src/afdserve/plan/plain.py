"""Plain vLLM, with tensor, data and expert parallelism."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass

from afdserve.plan.costs import Costs, Work
from afdserve.plan.quantisation import FP8, NVFP4
from afdserve.plan.server import Server, Step, in_turn, overlapped

GATHER, BY_PICK, BY_HOST = "", "deepep_low_latency", "deepep_high_throughput"
"""vLLM's all-to-all back ends: a row goes to every GPU, or once for each pick, or for each host."""
MAX_STAGES = 8


def all_to_all_s(costs: Costs, tokens: float, group: int, backend: str) -> float:
    """One layer's dispatch and combine, where each of `group` GPUs has `tokens`."""
    shape, joined = costs.shape, costs.gpu.per_rack or costs.gpus_per_host
    islands = math.ceil(group / joined)
    if backend == GATHER:
        near, far = group - 1.0, (group - 1.0) * (islands > 1)
    elif backend == BY_PICK:
        near, far = shape.top_k * (1 - 1 / group), shape.top_k * (1 - 1 / islands)
    else:
        near = (group - 1) * costs.share_needing(group)
        far = (islands - 1) * costs.share_needing(islands)
    both_ways = 1.5 if shape.expert_format in (FP8.name, NVFP4.name) else 2
    a_byte = max(near / costs.near_rate, far / costs.far_rate)
    return 2 * costs.tuning.all_to_all_s + both_ways * costs.row_bytes(tokens) * a_byte


@dataclass(frozen=True)
class Plain(Server):
    backend: str = GATHER
    redundant: int | None = None
    """The copies of experts with which EPLB evens the load out. None without EPLB."""

    @property
    def name(self) -> str:
        name = f"vLLM, TP {self.tp}" + f", DP {self.engines} with EP" * (self.engines > 1)
        name += ", DeepEP" * bool(self.backend) + ", EPLB" * (self.redundant is not None)
        return name + ", DBO" * self.dbo

    @property
    def _held(self) -> float:
        """Experts on a GPU. Without EP it has a slice of each."""
        share = (self.costs.shape.experts + (self.redundant or 0)) / self.gpus
        return share if self.engines == 1 else math.ceil(share)

    def held_bytes(self, tokens: float) -> float:
        return self.costs.dense_bytes(self.tp) + self.costs.expert_bytes(self._held)

    def on_gpus(self, slowest: Work, tokens: float) -> Step:
        costs, halves, layers = self.costs, self.halves, self.costs.shape.expert_layers
        every = tokens * self.engines / halves
        busiest = costs.busiest(self.gpus) if self.engines > 1 and self.redundant is None else 1
        picks = every * costs.shape.top_k / self.gpus * busiest
        experts = layers * costs.vllm_experts_s(costs.touched(every, self._held), picks)
        attention, links = costs.attention_s(slowest.part(halves), self.tp), 0.0
        if self.engines > 1:
            sent = max(slowest.tokens, tokens * busiest) / halves / self.tp
            links = layers * all_to_all_s(costs, sent, self.gpus, self.backend)
        step = in_turn(attention=attention, experts=experts, links=links)
        if not self.dbo:
            return step
        each = overlapped(attention + experts, links, costs.tuning.not_overlapped)
        return Step(halves * each, step.bottleneck)

    def flags(self, tokens: float) -> list[str]:
        flags = ["--enable-expert-parallel"] * (self.engines > 1) + ["--enable-dbo"] * self.dbo
        flags += ["--all2all-backend", self.backend] * bool(self.backend)
        if self.redundant is not None:
            copies = json.dumps({"num_redundant_experts": self.redundant})
            flags += ["--enable-eplb", "--eplb-config", copies]
        return flags


class Pipeline(Server):
    """For prefill. Each stage has some of the layers, and works on a chunk of its own."""

    @property
    def name(self) -> str:
        return f"vLLM, TP {self.tp}, PP {self.stages}"

    @property
    def _largest_stage(self) -> float:
        layers = self.costs.shape.layers
        return math.ceil(layers / self.stages) / layers

    def held_bytes(self, tokens: float) -> float:
        return Plain(self.costs, self.tp, 1).held_bytes(tokens) * self._largest_stage

    def on_gpus(self, slowest: Work, tokens: float) -> Step:
        seconds, bottleneck = Plain(self.costs, self.tp, 1).on_gpus(slowest, tokens)
        return Step(seconds * self._largest_stage, bottleneck)

    def flags(self, tokens: float) -> list[str]:
        return []


def plain_servers(costs: Costs, tp: int, engines: int, *, decodes: bool) -> Iterator[Server]:
    """With each back end that suits these cards, and with and without EPLB and overlap."""
    experts, group, host = costs.shape.experts, tp * engines, costs.gpus_per_host
    if not decodes and 1 < engines <= MAX_STAGES and (group < host or group % host == 0):
        yield Pipeline(costs, tp, 1, stages=engines)
    if engines > 1 and group > experts:
        return
    yield Plain(costs, tp, engines)
    if engines > 1 and costs.gpu.nvlink_rate and costs.gpu.fp8_gain > 1:
        for redundant in [None] * (experts % group == 0) + [group - experts % group]:
            for dbo in (False, True):
                yield Plain(costs, tp, engines, dbo, BY_PICK if decodes else BY_HOST, redundant)
