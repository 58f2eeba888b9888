"""vLLM's expert kernel, as the peer in benchmarks."""

import contextlib

import torch
from vllm.model_executor.layers.fused_moe import override_config
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

from afdserve.experts import FP8_BLOCK
from afdserve.experts.formats import BlockFp8
from afdserve.experts.reference import ExpertWeights

SHARED_MEMORY = 227 << 10


def vllm_experts(
    layer: ExpertWeights,
    hidden: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    places: torch.Tensor | None,
    tile: dict[str, int] | None,
) -> torch.Tensor:
    """With no `tile`, as vLLM ships it. In a shard, `places` has each expert's place, or -1."""
    scales = layer.format.scales if isinstance(layer.format, BlockFp8) else None
    quant = scales and fp8_w8a8_moe_quant_config(*scales, block_shape=[FP8_BLOCK] * 2)
    with override_config(tile) if tile else contextlib.nullcontext():
        out: torch.Tensor = fused_experts(
            hidden, layer.up, layer.down, weights, ids, quant_config=quant, expert_map=places,
            global_num_experts=len(layer.up if places is None else places),
        )  # fmt: skip
    return out


def candidate_tiles(picks_per_expert: float, *, fp8: bool) -> list[dict[str, int]]:
    """A small search around the tiles that vLLM's tuned files have for Hopper GPUs."""
    if picks_per_expert <= 16:
        rows, wide = [16], [(64, 128, 4, 3), (64, 128, 4, 5), (128, 128, 4, 3), (64, 256, 4, 3)]
    else:
        rows = [32, 64] if picks_per_expert <= 48 else [64, 128]
        wide = [(128, 128, 4, 3), (128, 128, 8, 4), (128, 64, 4, 4), (256, 64, 8, 4)]
    return [
        {
            "BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": k, "GROUP_SIZE_M": 1,
            "SPLIT_K": 1, "num_warps": warps, "num_stages": stages,
        }
        for m in rows
        for n, k, warps, stages in wide
        if (k == FP8_BLOCK if fp8 else 2 * (m + n) * k * stages <= SHARED_MEMORY)
    ]  # fmt: skip
