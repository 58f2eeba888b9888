"""Seeded expert weights and routing, which both sides of a comparison share."""

import torch

from afdserve.experts import FP8_BLOCK
from afdserve.experts.formats import UNQUANTISED, BlockFp8
from afdserve.experts.reference import ExpertWeights
from afdserve.plan.profile import DTYPE_NAMES, Hardware
from afdserve.plan.shape import Shape

DTYPES = {name: getattr(torch, full) for name, full in DTYPE_NAMES.items()}
Tokens = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""hidden, ids and weights."""


def row_dtype(dtype: str) -> torch.dtype:
    return DTYPES["bf16" if dtype == "fp8" else dtype]


def seeded_layer(shape: Shape, dtype: str, seed: int, device: torch.device) -> ExpertWeights:
    draw = torch.Generator(device).manual_seed(seed)
    matrices, scales = [], []
    for rows, depth in ((2 * shape.expert_width, shape.hidden), (shape.hidden, shape.expert_width)):
        size = shape.experts, rows, depth
        values = torch.randn(size, generator=draw, device=device, dtype=torch.bfloat16)
        if dtype == "fp8":
            blocks = shape.experts, rows // FP8_BLOCK, depth // FP8_BLOCK
            scales.append((torch.rand(blocks, generator=draw, device=device) + 0.5) * depth**-0.5)
        else:
            values *= depth**-0.5
        matrices.append(values.to(DTYPES[dtype]))
    format = BlockFp8((scales[0], scales[1])) if scales else UNQUANTISED
    return ExpertWeights(matrices[0], matrices[1], format=format)


def seeded_tokens(
    shape: Shape, count: int, dtype: str, seed: int, device: torch.device, routing: str = "uniform"
) -> Tokens:
    """With skewed routing, the nth most popular expert is drawn with a weight of 1/n."""
    draw = torch.Generator().manual_seed(seed)
    rank = torch.randperm(shape.experts, generator=draw) + 1.0
    popularity = 1 / rank if routing == "skewed" else torch.ones_like(rank)
    ids = torch.multinomial(popularity.expand(count, -1), shape.top_k, generator=draw)
    weights = torch.rand(count, shape.top_k, generator=draw).softmax(1)
    hidden = torch.randn(count, shape.hidden, generator=draw).to(row_dtype(dtype))
    return hidden.to(device), ids.int().to(device), weights.to(device)


def floor_seconds(
    shape: Shape, hardware: Hardware, dtype: str, tokens: float, touched: float
) -> float:
    """The longer of reading each touched expert once, and the arithmetic."""
    size = DTYPES[dtype].itemsize
    flops = 2 * tokens * shape.top_k * shape.expert_parameters
    read = touched * shape.expert_parameters * size
    return max(read / hardware.read_rate, flops / (hardware.flops * 2 / size))
