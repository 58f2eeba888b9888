"""Chooses between our expert kernels and vLLM's for a loaded layer."""

import functools
from typing import Any

import torch

from afdserve.experts import FP8_BLOCK
from afdserve.experts.bank import ExpertBank, FunctionBank, own_bank
from afdserve.experts.cpu import CpuExperts
from afdserve.experts.formats import UNQUANTISED, BlockFp8, ExpertFormat
from afdserve.experts.host_copy import Arena, HostCopy
from afdserve.experts.reference import ExpertWeights
from afdserve.logs import log
from afdserve.vllm_plugin.ffn.loading import ShardLoader
from afdserve.vllm_plugin.ffn.shard import ShardExperts
from afdserve.vllm_plugin.plain_experts import PlainMethod

ARENA_MARGIN = 1 << 26
"""For each tensor to start on a page. What is not written takes no memory."""


def bank_of(layer: ShardExperts) -> ExpertBank:
    """Ours where it is known to be right and faster, else vLLM's."""
    if isinstance(layer.quant_method, PlainMethod):
        return layer.quant_method.bank
    weights = _weights(layer)
    own = own_bank(weights, layer.model_experts) if weights else None
    _say("afdserve's" if own else "vLLM's")
    return own or FunctionBank(layer.forward)


def load_host_copy(loader: ShardLoader, size: int) -> HostCopy | None:
    """Loads experts of `size` bytes into shared memory, if our CPU kernel computes them."""
    arena = Arena(2 * size + ARENA_MARGIN)  # In float32 they may yet be widened.
    loader.load(arena.allocate)
    methods = [layer.quant_method for layer in loader.layers]
    if not all(isinstance(getattr(method, "bank", None), CpuExperts) for method in methods):
        return None
    return HostCopy.taking([vars(method).pop("bank").weights for method in methods], arena)


@functools.cache
def _say(whose: str) -> None:
    log.info("Experts run on %s kernels", whose)


def _format(quant: Any) -> ExpertFormat | None:
    if quant.use_fp8_w8a8 and list(quant.block_shape or ()) == [FP8_BLOCK] * 2:
        return BlockFp8((quant.w1_scale.float().contiguous(), quant.w2_scale.float().contiguous()))
    return UNQUANTISED if quant.quant_dtype is None and quant.w1_scale is None else None


def _weights(layer: ShardExperts) -> ExpertWeights | None:
    """What vLLM's method holds, if it is in one of our formats."""
    kernel: Any = getattr(getattr(layer.quant_method, "moe_kernel", None), "fused_experts", None)
    # vLLM's other kernels rearrange the weights.
    if type(kernel).__name__ != "TritonExperts" or layer.padded:
        return None
    shaping = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    if layer.activation.value != "silu" or layer.moe_config.has_bias or shaping != (None,) * 3:
        return None
    format = _format(kernel.quant_config)
    if format is None or layer.moe_config.in_dtype not in (torch.bfloat16, torch.float16):
        return None
    return ExpertWeights(
        layer.w13_weight.data,
        layer.w2_weight.data,
        weight_on_input=layer.apply_router_weight_on_input,
        format=format,
    )
