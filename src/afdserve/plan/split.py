"""Attention ranks and a pool of FFN ranks on GPUs, as afdserve runs them."""

import json
import math
from dataclasses import dataclass
from typing import NamedTuple

from afdserve.config import EXTRA, GIB, MAX_LANE_TOKENS, ConnectorSettings
from afdserve.experts import MAX_BATCH_REQUESTS, fp8_row_bytes
from afdserve.plan.costs import Costs, Work
from afdserve.plan.quantisation import FP8
from afdserve.plan.server import Server, Step, in_turn, queued

DEFAULTS = ConnectorSettings()
LEAST_LANE_TOKENS = 256
LANE_MARGIN = 1.25
"""For the picks and weights beside the rows."""
SMALL_LANES = GIB
"""Lanes that take no more than this on a GPU keep their default size."""


class Layer(NamedTuple):
    """The seconds that one layer's requests take at the busiest FFN rank."""

    gpu: float
    host: float
    links: float

    @property
    def busy(self) -> float:
        """With more requests waiting, the host prepares one batch while the GPU runs another."""
        return max(self.gpu, self.host)


@dataclass(frozen=True)
class Pool:
    costs: Costs
    ranks: int
    senders: int
    """The attention ranks of all its servers."""
    is_far: bool
    """Whether requests cross between hosts. They then use the network, even in an NVLink rack."""

    @property
    def expert_bytes(self) -> float:
        return self.costs.expert_bytes(math.ceil(self.costs.shape.experts / self.ranks))

    def layer(self, tokens: float, requests: int, far_rate: float, out: float = 1) -> Layer:
        """For `requests` that come together with `tokens` in all.

        `out` is the size of a row over that of its answer.
        """
        costs, tuning, shards = self.costs, self.costs.tuning, self.ranks
        batches = math.ceil(max(tokens / MAX_LANE_TOKENS, requests / MAX_BATCH_REQUESTS))
        busiest, each = costs.busiest(shards), tokens / batches
        touched = costs.touched(each, math.ceil(costs.shape.experts / shards))
        kernel = costs.afd_experts_s(touched, each * costs.shape.top_k / shards * busiest)
        gpu, host, links = batches * (kernel + tuning.batch_s), batches * tuning.launch_s, 0.0
        needed = costs.row_bytes(tokens) * costs.share_needing(shards / min(busiest, shards))
        if self.is_far:
            from_one = costs.row_bytes(tokens / requests) * costs.share_needing(shards) * shards
            links = (1 + out) * max(needed, from_one) / min(far_rate, costs.far_rate)
            links += tuning.relay_s
            host += requests * tuning.request_s
        else:  # The rank's own kernels copy its rows, and write the answers back.
            gpu += (1 + out) * needed / costs.near_rate
        return Layer(gpu, host, links)


@dataclass(frozen=True, kw_only=True)
class Split(Server):
    pool: Pool
    is_async: bool = False

    @property
    def name(self) -> str:
        name = f"{self.gpus}A{self.pool.ranks}F" + f", TP {self.tp}" * (self.tp > 1)
        return name + ", DBO" * self.dbo + ", async" * self.is_async

    @property
    def in_lockstep(self) -> int:
        return 1 if self.is_async else self.engines

    @property
    def _matrices(self) -> int:
        """In the largest lane: the request's, and the answers'. Far ranks share top-k of those."""
        pool = self.pool
        if not pool.is_far:
            return 1 + pool.ranks
        near = -pool.senders % self.costs.gpus_per_host
        return 1 + min(pool.ranks, near + self.costs.shape.top_k) + DEFAULTS.spare_replicas

    @property
    def _out(self) -> float:
        """Dispatch quantises the rows where our FP8 kernel would."""
        shape, cards = self.costs.shape, (self.costs.gpu, self.pool.costs.gpu)
        if shape.expert_format == FP8.name and all(card.has_own_kernels for card in cards):
            return fp8_row_bytes(shape.row_width) / self.costs.row_bytes(1)
        return 1

    def _lane_bytes(self, lane_tokens: int) -> tuple[float, float]:
        """On an attention rank, and on an FFN rank, which has a copy of each far lane."""
        matrix = self.halves * self.costs.row_bytes(lane_tokens)
        return matrix * self._matrices, matrix * 2 * self.pool.senders * self.pool.is_far

    def lane_tokens(self, tokens: float) -> int:
        """Enough that no step goes in pieces."""
        needed = max(tokens / self.tp / self.halves, LEAST_LANE_TOKENS)
        are_small = max(self._lane_bytes(DEFAULTS.lane_tokens)) <= SMALL_LANES
        if are_small and needed <= DEFAULTS.lane_tokens:
            return DEFAULTS.lane_tokens
        return min(1 << math.ceil(math.log2(needed)), MAX_LANE_TOKENS)

    def ffn_bytes(self, tokens: float) -> float:
        return self.pool.expert_bytes + self._lane_bytes(self.lane_tokens(tokens))[1]

    def held_bytes(self, tokens: float) -> float:
        return self.costs.dense_bytes(self.tp) + self._lane_bytes(self.lane_tokens(tokens))[0]

    def room(self, tokens: float) -> int:
        pool_fits = self.pool.costs.spare_bytes(self.ffn_bytes(tokens)) >= 0
        return super().room(tokens) if pool_fits else 0

    def layer(self, tokens: float) -> Layer:
        """For one half of a step: of all engines, or in async mode of one."""
        merged = self.in_lockstep
        tokens *= merged / self.halves
        return self.pool.layer(tokens, merged * self.tp, self.costs.far_rate, self._out)

    def on_gpus(self, slowest: Work, tokens: float) -> Step:
        halves, layers, layer = self.halves, self.costs.shape.expert_layers, self.layer(tokens)
        attention = self.costs.attention_rank_s(slowest.part(halves), self.tp)
        alone, largest = in_turn(
            attention=attention,
            experts=layers * layer.gpu,
            loop=layers * layer.host,
            links=layers * layer.links,
        )
        busy, batches = layers * layer.busy, halves * self.engines // self.in_lockstep
        if self.is_async:
            alone = queued(alone, (batches - 1) * busy, busy)
        # Two halves overlap each other, but each must still pass through its own parts.
        return max(
            Step(alone, largest),
            Step(self.costs.halves_s(slowest, self.tp) if self.dbo else attention, "attention"),
            Step(batches * busy, "experts" if layer.gpu >= layer.host else "loop"),
        )

    def settings(self, tokens: float) -> dict[str, int]:
        """Those of the connector that must differ from their defaults."""
        lanes, lane_tokens = self.halves * self.pool.senders, self.lane_tokens(tokens)
        near = min(lanes, self.halves * self.costs.gpus_per_host)  # These count whole.
        matrices = near * self._matrices + (lanes - near) * 2
        mib = LANE_MARGIN * matrices * self.costs.row_bytes(lane_tokens) / 2**20
        wanted = {
            "lane_tokens": lane_tokens,
            "max_lanes": max(lanes, DEFAULTS.max_lanes),
            "max_lane_mib": max(math.ceil(mib), DEFAULTS.max_lane_mib),
        }
        return {key: value for key, value in wanted.items() if value != getattr(DEFAULTS, key)}

    def whole(self) -> list[str]:
        flags = ["--attention", str(self.gpus), "--ffn", str(self.pool.ranks)]
        return flags + ["--tensor-parallel-size", str(self.tp)] * (self.tp > 1)

    def flags(self, tokens: float) -> list[str]:
        return ["--enable-dbo"] * self.dbo + ["--async"] * self.is_async + self.pool_flags(tokens)

    def pool_flags(self, tokens: float) -> list[str]:
        settings = self.settings(tokens)
        config = ["--additional-config", json.dumps({"afd": {EXTRA: settings}})]
        return config * bool(settings)
