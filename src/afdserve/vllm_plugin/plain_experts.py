"""Experts on devices where we supply the kernel, as a vLLM quantisation method."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from afdserve.errors import ConfigError
from afdserve.experts.bank import own_bank
from afdserve.experts.packing import Allocate
from afdserve.experts.reference import ExpertWeights
from afdserve.vllm_plugin.quantised.experts import MATRICES, StoredExperts
from afdserve.vllm_plugin.quantised.model_config import RANDOM_FORMATS, hidden_scheme


class PlainMethod(UnquantizedFusedMoEMethod):
    """Keeps vLLM's parameters and loading, and its routers, which its CPU kernel would bypass."""

    is_monolithic = False
    supports_internal_mk = False
    """So vLLM's runner gathers the tokens of data-parallel engines, and sums the results."""

    def __init__(self, moe: Any) -> None:
        """Skips the choice among vLLM's kernels, none of which may suit this device."""
        super(UnquantizedFusedMoEMethod, self).__init__(moe)
        self.unquantized_backend = self.experts_cls = None
        self.stored: StoredExperts | None = None
        """For a quantised checkpoint, which vLLM takes for an unquantised one."""
        self._allocate: Allocate | None = None

    def create_weights(self, layer: RoutedExperts, **sizes: Any) -> None:
        super().create_weights(layer, **sizes)
        config = get_current_vllm_config()
        scheme = config.model_config and hidden_scheme(config.model_config)
        # A tensor-parallel slice may cut through groups, so it is dequantised like a dense layer.
        if scheme and self.moe.tp_size == 1:
            is_random = config.load_config.load_format in RANDOM_FORMATS
            self.stored = StoredExperts(layer, scheme if is_random else None)

    def load_into(self, layer: RoutedExperts, allocate: Allocate) -> None:
        """Call before any weight is read."""
        self._allocate = allocate
        # In float32 a matrix may yet change its width, and would leave its first place unused.
        if not self.stored and layer.params_dtype != torch.float32:
            for matrix in (layer.w13_weight, layer.w2_weight):
                matrix.data = allocate(matrix.shape, matrix.dtype)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if any(x is not None for x in (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)):
            raise ConfigError("Experts whose SwiGLU has a limit or scale of its own need a GPU.")
        others: dict[str, Any] = {
            "up_bias": layer.w13_bias.data if self.moe.has_bias else None,
            "down_bias": layer.w2_bias.data if self.moe.has_bias else None,
            "activation": layer.activation.value,
            "weight_on_input": layer.apply_router_weight_on_input,
        }
        if self.stored:
            weights = self.stored.read(self._allocate, **others)
        else:
            weights = ExpertWeights(layer.w13_weight.data, layer.w2_weight.data, **others)
        bank = own_bank(weights, self.moe.num_experts)
        assert bank is not None, "these devices have a bank for all that they load"
        self.bank = bank
        # The bank may hold a narrower copy, or move. Nothing else may keep its memory alive.
        for name in MATRICES:
            nothing = weights.up.new_empty(0, dtype=layer.params_dtype)
            if self.stored:
                setattr(layer, name, torch.nn.Parameter(nothing, requires_grad=False))
            getattr(layer, name).data = nothing
        self.stored = self._allocate = None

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
