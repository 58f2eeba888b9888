"""Experts in host memory: afdserve's resident experts, and vLLM's offload."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple, Self

from afdserve.config import GIB
from afdserve.experts import STAGED_SHARE
from afdserve.plan.costs import Costs, Work
from afdserve.plan.server import Server, Step, in_turn

PCIE_SHARE = 0.75
"""Of the line rate, what fetching reaches unless the user knows better."""
CORES_RATE = 70e9
BALANCING_ROUNDS = 3
TILE_ROWS = 128
"""vLLM's kernel reads an expert once for so many of its picks."""


def _least_loaded(share: float, skew: float) -> float:
    """The mean load of that share of the experts, over the mean of all. Loads are log-normal."""
    normal, sigma = NormalDist(), math.sqrt(math.log1p(skew**2))
    return normal.cdf(normal.inv_cdf(share) - sigma) / share if share < 1 else 1


class Host(NamedTuple):
    fetch_rate: float
    """For each GPU."""
    cores_rate: float = CORES_RATE
    hit_rate: float | None = None
    """The share of picks that find their expert resident, where the user knows it."""
    memory: float = math.inf
    loads_experts: bool = True
    """Whether a CPU FFN rank can read the checkpoint's format."""


@dataclass(frozen=True, kw_only=True)
class InHostMemory(Server):
    host: Host
    requests: int
    """That the cache has room for."""
    share: float
    """Of the experts, what is on the GPUs of an engine."""

    @classmethod
    def filling(cls, costs: Costs, tp: int, engines: int, host: Host, requests: int) -> Self | None:
        """With as many experts as the cache leaves room for, in whole percent."""
        empty = cls(costs, tp, engines, host=host, requests=requests, share=0)
        spare = costs.spare_bytes(empty.held_bytes(0) + requests * costs.request_bytes(tp))
        every = replace(empty, share=1).held_bytes(0) - empty.held_bytes(0)
        full = replace(empty, share=min(math.floor(100 * spare / every), 100) / 100)
        return full if spare >= 0 and full.is_possible and full.host_bytes <= host.memory else None

    @property
    @abstractmethod
    def is_possible(self) -> bool: ...

    @property
    @abstractmethod
    def host_bytes(self) -> float: ...

    @property
    def in_lockstep(self) -> int:
        return 1

    def held_bytes(self, tokens: float) -> float:
        return (self.costs.dense_bytes(1) + self.share * self.costs.shape.expert_bytes) / self.tp

    def room(self, tokens: float) -> int:
        return self.requests

    def _kernel_s(self, tokens: float) -> float:
        """For one layer, if it were all on the GPUs."""
        costs, shape = self.costs, self.costs.shape
        touched = costs.touched(tokens, shape.experts / self.tp)
        return costs.vllm_experts_s(touched, tokens * shape.top_k / self.tp)


class Resident(InHostMemory):
    """Each tensor-parallel rank keeps and fetches a slice of the experts. All share the cores."""

    @property
    def name(self) -> str:
        name = f"{self.gpus}A, {self.share:.0%} resident"
        return name + f", TP {self.tp}" * (self.tp > 1)

    @property
    def _layers_on_host(self) -> int:
        """Those that host memory cannot hold live only on the GPUs."""
        shape = self.costs.shape
        return int(shape.expert_layers * min(self.host.memory / shape.expert_bytes, 1))

    @property
    def _cached(self) -> float:
        """The share of those layers' experts that is resident."""
        return 1 - (1 - self.share) * self.costs.shape.expert_layers / self._layers_on_host

    @property
    def is_possible(self) -> bool:
        return self.host.loads_experts and self._layers_on_host > 0 and self._cached >= 0

    @property
    def host_bytes(self) -> float:
        shape = self.costs.shape
        return shape.expert_bytes * self._layers_on_host / shape.expert_layers

    def _misses(self, tokens: float) -> tuple[float, float]:
        """One layer's seconds, and the share of its missing experts that are fetched.

        The picks that miss fall evenly on the experts that are away.
        """
        shape, tuning, host = self.costs.shape, self.costs.tuning, self.host
        cached = self._cached
        hits = math.sqrt(cached) if host.hit_rate is None else host.hit_rate * bool(cached)
        away = shape.experts * (1 - cached)
        if not (a_token := min(shape.top_k * (1 - hits), away)):
            return 0, 0
        missing, picks = away * (1 - (1 - a_token / away) ** tokens), tokens * a_token
        size = shape.expert_parameters * shape.weight_bytes
        fetches, sent = self.tp * host.fetch_rate / size * bool(cached), 1.0
        for _ in range(BALANCING_ROUNDS):  # The cores take the experts with the fewest picks.
            rows = 1 + (picks / missing - 1) * _least_loaded(sent, tuning.skew)
            arithmetic = 2 * rows * shape.expert_parameters / tuning.cores_flops
            sends = 1 / math.hypot(size / host.cores_rate, arithmetic) / self.engines
            sent = sends / (sends + fetches)
        by_memory = tuning.fetch_beside_cores * (host.cores_rate / self.engines / size + fetches)
        together = max(min(sends + fetches, by_memory), sends, fetches)
        return missing / together + tuning.cores_call_s * (1 - math.exp(-picks)), 1 - sent

    def on_gpus(self, slowest: Work, tokens: float) -> Step:
        costs, layers = self.costs, self.costs.shape.expert_layers
        each, fetched = self._misses(slowest.tokens)
        misses = self._layers_on_host * each
        step = in_turn(
            attention=costs.attention_rank_s(slowest, self.tp),
            experts=layers * self._kernel_s(slowest.tokens) * bool(self.share),
            misses=misses,
        )
        if not slowest.prompt_tokens:
            return step
        # While the GPU computes, the link goes on with the next layer's experts. The cores wait.
        staged = STAGED_SHARE * self.host_bytes / self.tp / self.host.fetch_rate
        ahead = min(step.seconds - misses, misses, staged)
        return Step(step.seconds - fetched * ahead, step.bottleneck)

    def flags(self, tokens: float) -> list[str]:
        flags = [
            "--ffn-devices",
            "cpu",
            "--resident-experts",
            f"{100 * self._cached / self.tp:.3g}%",
        ]
        on_gpus = self.costs.shape.expert_layers - self._layers_on_host
        return flags + ["--resident-layers", str(on_gpus)] * (on_gpus > 0)


class Offloaded(InHostMemory):
    """vLLM's kernels read the other layers' experts over PCIe in every step."""

    @property
    def name(self) -> str:
        return f"vLLM, TP {self.tp}, {1 - self.share:.0%} offloaded"

    @property
    def is_possible(self) -> bool:
        return self.engines == 1 and self.share < 1

    @property
    def host_bytes(self) -> float:
        return self.costs.shape.expert_bytes * (1 - self.share)

    def on_gpus(self, slowest: Work, tokens: float) -> Step:
        costs, shape = self.costs, self.costs.shape
        touched, picks = costs.touched(tokens, shape.experts), tokens * shape.top_k
        read = costs.expert_bytes(max(touched, picks / TILE_ROWS)) * (1 - self.share)
        return in_turn(
            attention=costs.attention_s(slowest, self.tp),
            experts=shape.expert_layers * self.share * self._kernel_s(tokens),
            misses=read / self.tp / self.host.fetch_rate,
        )

    def flags(self, tokens: float) -> list[str]:
        gib = math.ceil(10 * self.host_bytes / self.tp / GIB) / 10
        return ["--cpu-offload-gb", f"{gib:g}", "--cpu-offload-params", "experts"]
