"""Quantises rows at dispatch, with the very code that block-FP8 experts would apply to them."""

import torch
import triton
import triton.language as tl

from afdserve.backends.base import Backend
from afdserve.backends.cuda.early_launch import after_previous
from afdserve.experts.cuda.fused_rows import GROUP, quantise


@triton.jit
def _quantise_rows(  # type: ignore[no-untyped-def]
    hidden, out, H: tl.constexpr, ROW_BYTES: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    after_previous(EARLY)
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[:, None]
    cells, valid = group * GROUP + tl.arange(0, GROUP)[None, :], group < H // GROUP
    narrow, scale = quantise(tl.load(hidden + row * H + cells, valid, other=0.0))
    start = out + row * ROW_BYTES
    tl.store(start + cells, narrow.to(tl.uint8, bitcast=True), valid)
    tl.store((start + H).to(tl.pointer_type(tl.float32)) + group, scale, valid)


def quantise_rows(hidden: torch.Tensor, out: torch.Tensor, backend: Backend) -> None:
    """Fill the first rows of `out`, which is uint8 [tokens, fp8_row_bytes]. Both are contiguous."""
    tokens, size = hidden.shape
    groups = triton.next_power_of_2(size // GROUP.value)
    _quantise_rows[(tokens,)](hidden, out, size, out.shape[1], groups, **backend.early_launch)
