"""What the kernels of one GPU take, for one model."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import NormalDist
from typing import NamedTuple

from afdserve.config import GIB
from afdserve.plan.mixers import ACTIVATION_BYTES
from afdserve.plan.quantisation import FP8, MXFP4, NVFP4, UNQUANTISED
from afdserve.plan.shape import Shape
from afdserve.plan.tuning import DEFAULT_TUNING, Tuning

USABLE_MEMORY = 0.9
RESERVED_BYTES = 3 * GIB
FLOPS_A_STATE_BYTE = 2


class Gpu(NamedTuple):
    memory: float
    read_rate: float
    flops: float
    """In 16 bits."""
    nvlink_rate: float
    """In one direction, as the other links'. 0 without NVLink."""
    pcie_rate: float = 64e9
    fp8_gain: float = 2
    """In arithmetic, over 16 bits."""
    fp4_gain: float = 1
    network_gbps: float = 400
    per_host: int = 8
    per_rack: int = 0
    """Where NVLink joins several hosts."""
    has_own_kernels: bool = False
    name: str = ""


class Work(NamedTuple):
    """What one engine does in a step."""

    requests: float
    """That are decoding."""
    context: float
    prompt_tokens: float = 0
    position: float = 0
    """The mean of those tokens' places in their prompts."""
    queries: int = 1
    """For each decoding request. Speculation has several."""

    @property
    def tokens(self) -> float:
        return self.requests * self.queries + self.prompt_tokens

    def part(self, parts: int) -> "Work":
        return Work(
            self.requests / parts, self.context, self.prompt_tokens / parts, self.position,
            self.queries,
        )  # fmt: skip


@cache
def largest_of(count: float) -> float:
    """How many standard deviations the largest of `count` normal draws is above their mean."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))  # Blom's approximation.


@dataclass(frozen=True)
class Costs:
    shape: Shape
    gpu: Gpu
    context: float
    gpus_per_host: int
    network_gbps: float
    tuning: Tuning = DEFAULT_TUNING
    is_fp8_cache: bool = False

    def request_bytes(self, tp: int) -> float:
        return self.shape.request_bytes(self.context, tp, is_fp8=self.is_fp8_cache)

    def dense_bytes(self, tp: int) -> float:
        return self.shape.other_bytes / tp

    def expert_bytes(self, experts: float) -> float:
        """Of so many in each layer."""
        return self.shape.expert_bytes * experts / self.shape.experts

    def spare_bytes(self, held: float) -> float:
        return USABLE_MEMORY * self.gpu.memory - RESERVED_BYTES - held

    def row_bytes(self, tokens: float) -> float:
        """Of rows for the experts, or of their answers."""
        return tokens * self.shape.row_width * ACTIVATION_BYTES

    @property
    def near_rate(self) -> float:
        """Between two GPUs of a host."""
        return (self.gpu.nvlink_rate or self.gpu.pcie_rate) * self.tuning.link_rate

    @property
    def far_rate(self) -> float:
        return min(self.network_gbps * 1e9 / 8, self.gpu.pcie_rate) * self.tuning.link_rate

    def _kernel_s(self, read: float, flops: float, shares: tuple[float, float]) -> float:
        """Reading and arithmetic overlap, but not perfectly where they are about equal."""
        return math.hypot(read / shares[0] / self.gpu.read_rate, flops / shares[1] / self.gpu.flops)

    def _gain(self, weights: str) -> float:
        """Of vLLM's arithmetic on weights of this format, over 16 bits."""
        fp8, fp4 = self.gpu.fp8_gain, self.gpu.fp4_gain
        gains = {FP8.name: fp8, NVFP4.name: fp4, MXFP4.name: min(fp8, fp4)}
        gain = gains.get(weights, 1)
        return gain * self.tuning.narrow_matmul if gain > 1 else 1

    @cached_property
    def _dense(self) -> tuple[float, float]:
        """The bytes that a step reads, and a token's arithmetic as if it were all in 16 bits."""
        shape = self.shape
        slower = 1 - shape.dense_quantised * (1 - 1 / self._gain(shape.dense_format))
        head = UNQUANTISED.bytes * shape.embedding_parameters
        return shape.other_bytes - shape.embedding_bytes + head, 2 * shape.dense_parameters * slower

    def attention_s(self, work: Work, tp: int) -> float:
        """The GPU's time for a step of one engine, less the routed experts."""
        shape, tuning, tokens = self.shape, self.tuning, work.tokens
        shares, queries = (
            (tuning.attention_read, tuning.attention_matmul),
            work.requests * work.queries,
        )
        read, flops = self._dense
        flops = tokens * flops + 2 * queries * shape.embedding_parameters
        dense = self._kernel_s(read / tp, flops / tp, shares)

        read, flops = 2 * shape.state_bytes / tp, 0.0  # State is written too.
        prompt_flops = FLOPS_A_STATE_BYTE * shape.state_bytes / tp
        for kind in shape.all_caches:
            entries, layers = kind.read(work.context), kind.layers / (1 if kind.is_index else tp)
            read += entries * kind.entry_bytes(tp, self.is_fp8_cache)
            flops += entries * layers * kind.flops
            if work.prompt_tokens:
                each = kind.prefill_flops or kind.flops
                prompt_flops += kind.read(work.position) * layers * each
        mixing = self._kernel_s(work.requests * read, queries * flops, shares)
        mixing += self._kernel_s(0, work.prompt_tokens * prompt_flops, shares)

        each_block = (tuning.layer_s + tuning.layer_token_s * tokens / tp) / 2
        if tp > 1:
            reduced = 2 * (tp - 1) / tp * tokens * shape.hidden * ACTIVATION_BYTES
            each_block += tuning.reduce_s + reduced / self.near_rate
        return dense + mixing + shape.layers * shape.blocks_a_layer * each_block

    def attention_rank_s(self, work: Work, tp: int) -> float:
        """The same with the exchange, if every answer came at once."""
        return self.attention_s(work, tp) + self.shape.expert_layers * self.tuning.exchange_s

    def halves_s(self, work: Work, tp: int) -> float:
        """The same for a split step. Where a decode graph can, it gives each half a stream."""
        shape = self.shape
        is_plain = shape.dense_format in (UNQUANTISED.name, FP8.name) and not shape.is_cut_whole
        on_two_streams = tp == 1 and is_plain and not work.prompt_tokens
        beside = on_two_streams * shape.expert_layers * self.tuning.front_s
        return 2 * (self.attention_rank_s(work.part(2), tp) - beside)

    def host_s(self, requests: float) -> float:
        """No step is shorter than this."""
        return requests * self.tuning.host_request_s

    def touched(self, tokens: float, experts: float) -> float:
        """How many of `experts` get a token, when `tokens` are routed uniformly over all."""
        return float(experts * (1 - (1 - self.shape.top_k / self.shape.experts) ** tokens))

    def busiest(self, shards: int) -> float:
        """The picks of the busiest of so many shards, over the mean."""
        held = math.ceil(self.shape.experts / shards)
        even = held * shards / self.shape.experts
        return even * (1 + self.tuning.skew * largest_of(shards) / math.sqrt(held))

    def share_needing(self, shards: float) -> float:
        """The share of tokens that have an expert in any one shard."""
        return float(1 - (1 - 1 / shards) ** self.shape.top_k)

    def _experts_s(self, touched: float, picks: float, shares: tuple[float, float]) -> float:
        size = self.shape.expert_parameters
        kernel = self._kernel_s(touched * size * self.shape.weight_bytes, 2 * picks * size, shares)
        return self.tuning.expert_call_s + kernel

    def vllm_experts_s(self, touched: float, picks: float) -> float:
        """One layer, on the best kernel that vLLM has."""
        matmul = self.tuning.vllm_matmul * self._gain(self.shape.expert_format)
        return self._experts_s(touched, picks, (self.tuning.vllm_read, matmul))

    def afd_experts_s(self, touched: float, picks: float) -> float:
        """One layer on an FFN rank. Only our own kernel is taken to gain from FP8 arithmetic."""
        tuning, weights = self.tuning, self.shape.expert_format
        shares = tuning.vllm_read, tuning.vllm_matmul
        if self.gpu.has_own_kernels and weights in (FP8.name, UNQUANTISED.name):
            shares = tuning.afd_read, tuning.afd_fp8_matmul if weights else tuning.afd_matmul
        return self._experts_s(touched, picks, shares)
