"""Copies experts from pinned host memory to their slots, by a list that is in device memory.

A graph cannot hold a DMA whose addresses change, so a kernel reads across the link instead.
"""

import math

import torch
import triton
import triton.language as tl

from afdserve.attention.resident.policy_kernels import PLACE_BITS, PLACE_MASK
from afdserve.backends import backend_of
from afdserve.backends.cuda.early_launch import after_previous
from afdserve.experts.reference import ExpertWeights

PROGRAMS = 64
BLOCK_BYTES = 16384
"""What a program has in flight. Together they must cover the link's latency."""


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
    copies, sources, targets, SIZES: tl.constexpr, BLOCKS: tl.constexpr, EARLY: tl.constexpr
):
    after_previous(EARLY)
    count = tl.load(copies)
    for part in tl.static_range(len(sources)):
        _copy(sources[part], targets[part], copies, count, SIZES[part], BLOCKS[part])


def fetch(
    source: ExpertWeights,
    cached: ExpertWeights,
    copies: torch.Tensor,
    programs: int = PROGRAMS,
    block_bytes: int = BLOCK_BYTES,
) -> None:
    """Queue `copies`, laid out like `CacheState.fetches`. The device must reach `source`."""
    sources, targets = tuple(source.tensors().values()), tuple(cached.tensors().values())
    _fetch[(programs,)](
        copies, sources, targets, tuple(math.prod(x.shape[1:]) for x in sources),
        tuple(block_bytes // x.itemsize for x in sources),
        num_warps=8, **backend_of(copies.device).early_launch,
    )  # fmt: skip
