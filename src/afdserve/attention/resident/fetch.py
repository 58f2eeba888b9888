"""Copies experts from pinned host memory to their slots, by a list that is in device memory.

A graph cannot hold a DMA whose addresses change, so a kernel reads across the link instead.
"""

import torch
import triton
import triton.language as tl

from afdserve.attention.resident.policy_kernels import PLACE_BITS, PLACE_MASK
from afdserve.backends import backend_of
from afdserve.backends.cuda.early_launch import after_previous
from afdserve.experts.reference import ExpertWeights

PROGRAMS = 64
BLOCK = 8192
"""Elements that a program has in flight. Together they must cover the link's latency."""


@triton.jit
def _copy(source, target, copies, count, SIZE: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    for work in range(tl.program_id(0), count * blocks, tl.num_programs(0)):
        entry = tl.load(copies + 1 + work // blocks).to(tl.int64)
        at = work % blocks * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(source + (entry >> PLACE_BITS) * SIZE + at, at < SIZE)
        tl.store(target + (entry & PLACE_MASK) * SIZE + at, values, at < SIZE)


@triton.jit
def _fetch(  # type: ignore[no-untyped-def]
    copies, up, down, up_bias, down_bias, to_up, to_down, to_up_bias, to_down_bias,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    after_previous(EARLY)
    count = tl.load(copies)
    _copy(up, to_up, copies, count, 2 * WIDTH * HIDDEN, BLOCK)
    _copy(down, to_down, copies, count, HIDDEN * WIDTH, BLOCK)
    if up_bias is not None:
        _copy(up_bias, to_up_bias, copies, count, 2 * WIDTH, BLOCK)
    if down_bias is not None:
        _copy(down_bias, to_down_bias, copies, count, HIDDEN, BLOCK)


def fetch(
    source: ExpertWeights,
    cached: ExpertWeights,
    copies: torch.Tensor,
    programs: int = PROGRAMS,
    block: int = BLOCK,
) -> None:
    """Queue `copies`, laid out like `CacheState.fetches`. The device must reach `source`."""
    _fetch[(programs,)](
        copies, source.up, source.down, source.up_bias, source.down_bias,
        cached.up, cached.down, cached.up_bias, cached.down_bias, *cached.down.shape[1:], block,
        num_warps=8, **backend_of(copies.device).early_launch,
    )  # fmt: skip
