"""Time and memory for each role. docs/planning.md gives the origin of every constant."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from afdserve.config import MAX_LANE_TOKENS
from afdserve.plan.mixers import ACTIVATION_BYTES
from afdserve.plan.shape import Shape

GIB = 1 << 30
USABLE_MEMORY = 0.9
RESERVED_BYTES = 3 * GIB
LINK_EFFICIENCY = 0.8
NVLINK_LATENCY_S = 8e-6
NETWORK_LATENCY_S = 30e-6


class Gpu(NamedTuple):
    memory: float
    read_rate: float
    flops: float
    """In 16 bits."""
    nvlink_rate: float


GPUS = {
    "h100": Gpu(79.6 * GIB, 3.21e12, 798e12, 450e9),
    "h200": Gpu(140.4 * GIB, 4.3e12, 790e12, 450e9),
}


class Tuning(NamedTuple):
    """The constants that profiles refit. `read` and `matmul` are shares of the GPU's peak rates."""

    attention_read: float = 0.97
    attention_matmul: float = 0.6
    layer_s: float = 46e-6
    layer_token_s: float = 0.16e-6
    host_request_s: float = 48e-6
    """The engine's CPU time for a request in a step, which runs beside the GPU's work."""
    exchange_s: float = 12e-6
    """On an attention rank, for each layer."""
    batch_s: float = 10e-6
    """On an FFN rank's GPU, for each batch."""
    turnaround_s: float = 50e-6
    """On an FFN rank's host, for each batch. Overlap hides it."""
    expert_call_s: float = 12e-6
    afd_read: float = 0.96
    afd_matmul: float = 0.55
    afd_fp8_matmul: float = 0.56
    vllm_read: float = 0.91
    vllm_matmul: float = 0.47


DEFAULT_TUNING = Tuning()


@dataclass(frozen=True)
class Costs:
    shape: Shape
    gpu: Gpu
    context: int
    gpus_per_host: int
    network_gbps: float
    tuning: Tuning = DEFAULT_TUNING

    def _kernel_s(self, read: float, flops: float, shares: tuple[float, float]) -> float:
        """Reading and arithmetic overlap, but not perfectly where they are about equal."""
        return math.hypot(read / shares[0] / self.gpu.read_rate, flops / shares[1] / self.gpu.flops)

    def transfer_s(self, tokens: float, gpus: int) -> float:
        """For one GPU to send or receive hidden states, within a group of `gpus`."""
        size = tokens * self.shape.hidden * ACTIVATION_BYTES / LINK_EFFICIENCY
        if gpus <= self.gpus_per_host:
            return NVLINK_LATENCY_S + size / self.gpu.nvlink_rate
        return NETWORK_LATENCY_S + size / (self.network_gbps * 1e9 / 8)

    def request_bytes(self, tp: int) -> float:
        return self.shape.request_bytes(self.context, tp)

    def dense_bytes(self, tp: int) -> float:
        return self.shape.other_bytes / tp

    def expert_bytes(self, experts: float) -> float:
        shape = self.shape
        return experts * shape.expert_layers * shape.expert_parameters * shape.weight_bytes

    def spare_bytes(self, weights: float) -> float:
        return USABLE_MEMORY * self.gpu.memory - RESERVED_BYTES - weights

    def attention_s(self, batch: float, tp: int) -> float:
        """The GPU's time for a decode step of one engine, less the routed experts."""
        shape, tuning = self.shape, self.tuning
        shares = tuning.attention_read, tuning.attention_matmul
        read = self.dense_bytes(tp) - 2 * shape.embedding_parameters / tp
        flops = batch * (
            shape.dense_parameters * shape.weight_bytes + 2 * shape.embedding_parameters
        )
        dense = self._kernel_s(read, flops / tp, shares)
        read = batch * (self.request_bytes(tp) + shape.state_bytes / tp)  # State is written too.
        flops = batch * shape.full_layers * self.context * shape.context_flops / tp
        reduce = 2 * self.transfer_s(2 * batch * (tp - 1) / tp, tp) if tp > 1 else 0
        each_layer = tuning.layer_s + tuning.layer_token_s * batch / tp + reduce
        return dense + self._kernel_s(read, flops, shares) + shape.layers * each_layer

    def attention_rank_s(self, batch: float, tp: int) -> float:
        """The same with the exchange, if every answer came at once."""
        return self.attention_s(batch, tp) + self.shape.expert_layers * self.tuning.exchange_s

    def host_s(self, batch: float) -> float:
        """No step is shorter than this."""
        return batch * self.tuning.host_request_s

    def touched(self, tokens: float, experts: float) -> float:
        """How many of `experts` get a token, when `tokens` are routed uniformly over all."""
        return float(experts * (1 - (1 - self.shape.top_k / self.shape.experts) ** tokens))

    def experts_s(self, tokens: float, experts: float, *, plain: bool) -> float:
        """One layer on a GPU that holds `experts`, when `tokens` are routed uniformly over all."""
        shape, tuning = self.shape, self.tuning
        read = self.touched(tokens, experts) * shape.expert_parameters * shape.weight_bytes
        flops = 2 * tokens * shape.top_k / shape.experts * experts * shape.expert_parameters
        if plain:  # In FP8 vLLM is credited with a kernel that reaches twice the 16-bit rate.
            shares = tuning.vllm_read, tuning.vllm_matmul * 2 / shape.weight_bytes
        else:
            fp8 = shape.weight_bytes == 1
            shares = tuning.afd_read, tuning.afd_fp8_matmul if fp8 else tuning.afd_matmul
        return tuning.expert_call_s + self._kernel_s(read, flops, shares)

    def ffn_rank_s(self, tokens: float, experts: float) -> float:
        """An FFN rank's GPU time for one layer."""
        batches = math.ceil(tokens / MAX_LANE_TOKENS)
        each = self.experts_s(tokens / batches, experts, plain=False) + self.tuning.batch_s
        return batches * each

    def share_needing(self, shards: int) -> float:
        """The share of tokens that have an expert in any one shard."""
        return 1 - (1 - 1 / shards) ** self.shape.top_k
