"""What vLLM gives an expert layer, without a model around it."""

import dataclasses

from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    RoutingMethodType,
)


def moe_config(experts, hidden, width, dtype, tp_size=1, **more):
    parallel = dataclasses.replace(FusedMoEParallelConfig.make_no_parallel(), tp_size=tp_size)
    return FusedMoEConfig(
        num_experts=experts, num_local_experts=experts, num_logical_experts=experts,
        experts_per_token=2, hidden_dim=hidden, intermediate_size=width,
        moe_parallel_config=parallel, activation=MoEActivation.SILU, in_dtype=dtype, device="cpu",
        routing_method=RoutingMethodType.Default, **more,
    )  # fmt: skip
