"""Unquantised experts on devices where we supply the kernel, as a vLLM quantisation method."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from afdserve.errors import ConfigError
from afdserve.experts.bank import own_bank
from afdserve.experts.reference import ExpertWeights


class PlainMethod(UnquantizedFusedMoEMethod):
    """Keeps vLLM's parameters and loading, and its routers, which its CPU kernel would bypass."""

    is_monolithic = False
    supports_internal_mk = False
    """So vLLM's runner gathers the tokens of data-parallel engines, and sums the results."""

    def __init__(self, moe: Any) -> None:
        """Skips the choice among vLLM's kernels, none of which may suit this device."""
        super(UnquantizedFusedMoEMethod, self).__init__(moe)
        self.unquantized_backend = self.experts_cls = None

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if any(x is not None for x in (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)):
            raise ConfigError("Experts with a clamped or scaled SwiGLU need a GPU.")
        weights = ExpertWeights(
            up=layer.w13_weight.data,
            down=layer.w2_weight.data,
            up_bias=layer.w13_bias.data if self.moe.has_bias else None,
            down_bias=layer.w2_bias.data if self.moe.has_bias else None,
            activation=layer.activation.value,
            weight_on_input=layer.apply_router_weight_on_input,
        )
        bank = own_bank(weights, self.moe.num_experts)
        assert bank is not None, "these devices have a bank for all unquantised weights"
        self.bank = bank
        # The bank may hold a narrower copy, and these would keep the original alive.
        layer.w13_weight.data = layer.w2_weight.data = weights.up.new_empty(0)

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **unused: Any,
    ) -> torch.Tensor:
        if layer.use_ep:
            topk_ids = layer.expert_map[topk_ids]
        return self.bank(x, topk_ids, topk_weights.float())
