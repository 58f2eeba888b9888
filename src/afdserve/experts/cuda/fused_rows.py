"""The one definition of an FP8 row, for the rank that dispatches it and the one that computes.

A quantised row of H values is H bytes of e4m3, then a float32 scale for each GROUP of them, then
padding to a multiple of 16 bytes.
"""

import torch
import triton
import triton.language as tl

from afdserve.backends.cuda.early_launch import after_previous
from afdserve.experts import FP8_BLOCK
from afdserve.experts.cuda.batch import FIELDS, IS_QUANTISED, ROW_AT, ROW_FLAGS
from afdserve.experts.formats import BlockFp8
from afdserve.experts.reference import ExpertWeights

FP8 = torch.float8_e4m3fn
FP8_MAX = tl.constexpr(448.0)
GROUP = tl.constexpr(FP8_BLOCK)
Rows = tuple[torch.Tensor, torch.Tensor | None]
"""Values side by side, and their scales if they are FP8."""


def weight_scales(layer: ExpertWeights) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    return layer.format.scales if isinstance(layer.format, BlockFp8) else (None, None)


@triton.jit
def quantise(values):  # type: ignore[no-untyped-def]
    """[n, GROUP] values -> the same in e4m3, and [n, 1] scales."""
    values = values.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), axis=1), 1e-10)[:, None] / FP8_MAX
    return tl.clamp(values / scale, -FP8_MAX, FP8_MAX).to(tl.float8e4nv), scale


@triton.jit
def _store(narrow, scale, valid, groups, quantised, scales):  # type: ignore[no-untyped-def]
    tl.store(quantised + groups * GROUP + tl.arange(0, GROUP)[None, :], narrow, valid)
    tl.store(scales + groups, scale, valid)


@triton.jit
def quantise_rows(  # type: ignore[no-untyped-def]
    records, like, quantised, scales, GROUPS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    """Bring a token's row from its lane, where it is in `like`'s dtype or already quantised."""
    after_previous(EARLY)
    token, group = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[:, None]
    record, cells = records + token * FIELDS, group * GROUP + tl.arange(0, GROUP)[None, :]
    row_at, flags = tl.load(record + ROW_AT), tl.load(record + ROW_FLAGS)
    valid = (row_at != 0) & (group < GROUPS)
    if flags & IS_QUANTISED:
        narrow = tl.load(tl.multiple_of(row_at.to(quantised.dtype), 16) + cells, valid)
        scale = tl.load((row_at + GROUPS * GROUP).to(scales.dtype) + group, valid)
    else:
        row = tl.multiple_of(row_at.to(like.dtype), 16)
        narrow, scale = quantise(tl.load(row + cells, valid, other=0.0))
    _store(narrow, scale, valid, token * GROUPS + group, quantised, scales)


@triton.jit(do_not_specialize=["picks"])
def quantise_activations(  # type: ignore[no-untyped-def]
    active, ids, quantised, scales, picks,
    COUNT: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    valid = tl.load(ids + group // GROUPS, group < picks * GROUPS, other=COUNT) < COUNT
    after_previous(EARLY)
    values = tl.load(active + group * GROUP + tl.arange(0, GROUP)[None, :], valid, other=0.0)
    narrow, scale = quantise(values)
    _store(narrow, scale, valid, group, quantised, scales)
