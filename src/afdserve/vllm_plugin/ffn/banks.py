"""Chooses between our expert kernels and vLLM's for a loaded layer."""

import functools
from typing import Any

import torch

from afdserve.experts.reference import ExpertWeights
from afdserve.logs import log
from afdserve.vllm_plugin.ffn.shard import ShardExperts


def fastest(layer: ShardExperts) -> Any:
    """A `FusedExperts` where ours are known to be right and faster, else an `ExpertLayer`."""
    if layer.home.type != "cuda":
        return layer.quant_method.experts if layer.home.type == "cpu" else layer.forward
    fused = _fused(layer)
    _say("afdserve's" if fused else "vLLM's")
    return fused or layer.forward


@functools.cache
def _say(whose: str) -> None:
    log.info("Experts run on %s kernels", whose)


def _fused(layer: ShardExperts) -> Any:
    from afdserve.experts.cuda.fused import FP8, GROUP, FusedExperts

    kernel: Any = getattr(getattr(layer.quant_method, "moe_kernel", None), "fused_experts", None)
    # vLLM's other kernels rearrange the weights.
    if type(kernel).__name__ != "TritonExperts" or layer.padded:
        return None
    shaping = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    if layer.activation.value != "silu" or layer.moe_config.has_bias or shaping != (None,) * 3:
        return None
    quant, scales = kernel.quant_config, None
    if quant.use_fp8_w8a8 and list(quant.block_shape or ()) == [GROUP.value] * 2:
        scales = quant.w1_scale.float().contiguous(), quant.w2_scale.float().contiguous()
    elif quant.quant_dtype is not None or quant.w1_scale is not None:
        return None
    weights = ExpertWeights(
        layer.w13_weight.data,
        layer.w2_weight.data,
        weight_on_input=layer.apply_router_weight_on_input,
    )
    if not FusedExperts.fits(weights) or (weights.up.dtype == FP8) != (scales is not None):
        return None
    if layer.moe_config.in_dtype not in (torch.bfloat16, torch.float16):
        return None
    return FusedExperts(weights, layer.model_experts, scales)
