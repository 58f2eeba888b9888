"""Time and memory for each role. docs/planning.md gives the origin of every constant."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from afdserve.plan.shape import ACTIVATION_BYTES, Shape

GIB = 1 << 30
USABLE_MEMORY = 0.9
RESERVED_BYTES = 3 * GIB
READ_EFFICIENCY = 0.9
MATMUL_EFFICIENCY = 0.45
LAYER_S = 55e-6
LAYER_TOKEN_S = 0.45e-6
EXPERT_CALL_S = 10e-6
EXCHANGE_S = 40e-6
LINK_EFFICIENCY = 0.8
NVLINK_LATENCY_S = 8e-6
NETWORK_LATENCY_S = 30e-6


class Gpu(NamedTuple):
    memory: float
    read_rate: float
    flops: float
    """In 16 bits. FP8 weights double it."""
    nvlink_rate: float


GPUS = {
    "h100": Gpu(79.6 * GIB, 3.21e12, 798e12, 450e9),
    "h200": Gpu(140.4 * GIB, 4.3e12, 790e12, 450e9),
}


@dataclass(frozen=True)
class Costs:
    shape: Shape
    gpu: Gpu
    context: int
    gpus_per_host: int
    network_gbps: float

    def _kernel_s(self, read: float, flops: float, weight_bytes: float) -> float:
        """Reading and arithmetic overlap, but not perfectly where they are about equal."""
        rate = MATMUL_EFFICIENCY * self.gpu.flops * 2 / weight_bytes
        return math.hypot(read / (READ_EFFICIENCY * self.gpu.read_rate), flops / rate)

    def transfer_s(self, tokens: float, gpus: int) -> float:
        """For one GPU to send or receive hidden states, within a group of `gpus`."""
        size = tokens * self.shape.hidden * ACTIVATION_BYTES / LINK_EFFICIENCY
        if gpus <= self.gpus_per_host:
            return NVLINK_LATENCY_S + size / self.gpu.nvlink_rate
        return NETWORK_LATENCY_S + size / (self.network_gbps * 1e9 / 8)

    def request_bytes(self, tp: int) -> float:
        shape = self.shape
        cache = shape.full_layers * self.context * shape.kv_bytes / min(tp, shape.kv_heads)
        return cache + shape.state_bytes / tp

    def dense_bytes(self, tp: int) -> float:
        shape = self.shape
        return (shape.dense_parameters * shape.weight_bytes + 4 * shape.embedding_parameters) / tp

    def expert_bytes(self, experts: float) -> float:
        shape = self.shape
        return experts * shape.expert_layers * shape.expert_parameters * shape.weight_bytes

    def spare_bytes(self, weights: float) -> float:
        return USABLE_MEMORY * self.gpu.memory - RESERVED_BYTES - weights

    def attention_s(self, batch: float, tp: int) -> float:
        """A whole decode step of one engine, less the routed experts."""
        shape = self.shape
        read = self.dense_bytes(tp) - 2 * shape.embedding_parameters / tp
        flops = 2 * batch * (shape.dense_parameters + shape.embedding_parameters) / tp
        dense = self._kernel_s(read, flops, shape.weight_bytes)
        read = batch * (self.request_bytes(tp) + shape.state_bytes / tp)  # State is written too.
        flops = batch * shape.full_layers * self.context * shape.context_flops / tp
        reduce = 2 * self.transfer_s(2 * batch * (tp - 1) / tp, tp) if tp > 1 else 0
        each_layer = LAYER_S + LAYER_TOKEN_S * batch / tp + reduce
        return dense + self._kernel_s(read, flops, 2) + shape.layers * each_layer

    def touched(self, tokens: float, experts: float) -> float:
        """How many of `experts` get a token, when `tokens` are routed uniformly over all."""
        return float(experts * (1 - (1 - self.shape.top_k / self.shape.experts) ** tokens))

    def experts_s(self, tokens: float, experts: float) -> float:
        """One layer on a GPU that holds `experts`, when `tokens` are routed uniformly over all."""
        shape = self.shape
        chosen = shape.top_k / shape.experts
        read = self.touched(tokens, experts) * shape.expert_parameters * shape.weight_bytes
        flops = 2 * tokens * chosen * experts * shape.expert_parameters
        return EXPERT_CALL_S + self._kernel_s(read, flops, shape.weight_bytes)

    def share_needing(self, shards: int) -> float:
        """The share of tokens that have an expert in any one shard."""
        return 1 - (1 - 1 / shards) ** self.shape.top_k
