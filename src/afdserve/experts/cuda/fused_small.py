"""The two products for small batches, and for any widths, in Triton.

One reads rows where they lie and applies the activation, and the other projects back. The weights
are the left operand, because the tensor cores want 64 rows there and accept 16 columns, and an
expert often has only a few tokens.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from afdserve.backends import backend_of
from afdserve.backends.cuda.early_launch import after_previous
from afdserve.experts.cuda.batch import COUNT_STRIDE, FIELDS, ROW_AT, WRITTEN, Batch
from afdserve.experts.cuda.fused_rows import GROUP, Rows, quantise_activations, weight_scales
from afdserve.experts.cuda.tiles import Tile
from afdserve.experts.reference import ExpertWeights


@triton.jit
def _find(keys, work, COLUMN_TILES: tl.constexpr, PICKS: tl.constexpr):  # type: ignore[no-untyped-def]
    """A work item's expert, that expert's count, and the item's tile of picks and of columns.

    Items that read the same weights are neighbours, so all but the first find them in the cache.
    """
    key = tl.min(tl.where((keys >> 32) > work, keys, 1 << 62))
    expert, count = (key >> 16 & 0xFFFF).to(tl.int32), (key & 0xFFFF).to(tl.int32)
    tiles = tl.cdiv(count, PICKS)
    item = work - (key >> 32).to(tl.int32) + tiles * COLUMN_TILES
    return expert, count, item % tiles, item // tiles


@triton.jit
def _multiply_tile(  # type: ignore[no-untyped-def]
    matrices, matrix_scales, x, x_scales, out, picks, records, expert, tile, count,
    N: tl.constexpr, DEPTH: tl.constexpr, K: tl.constexpr, UP: tl.constexpr,
    PICKS: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
    KEEP: tl.constexpr,
):  # fmt: skip
    """One tile of an expert's lines, times the rows of the first `count` of `picks`."""
    real = tl.arange(0, PICKS) < count
    pick = tl.load(picks + tl.arange(0, PICKS), real, other=0)
    row = pick // K if UP else pick
    if UP and x_scales is None:
        rows = tl.multiple_of(tl.load(records + row * FIELDS + ROW_AT).to(x.dtype), 16)
    else:
        rows = x + row * DEPTH
    right = rows[:, None] + tl.arange(0, STEP)[None, :]
    column = tile * (LINES // 2 if UP else LINES)

    product = tl.zeros([LINES, PICKS], tl.float32)
    for at in tl.range(0, DEPTH // STEP, num_stages=STAGES):
        block = matrices.load([expert * N + tile * LINES, at * STEP])
        values = tl.load(right + at * STEP, real[:, None], other=0.0).T
        if x_scales is None:
            product = tl.dot(block, values, product)
        else:
            groups: tl.constexpr = DEPTH // GROUP
            row_scale = tl.load(x_scales + row * groups + at)[None, :]
            scale_at = matrix_scales + (expert * N + column) // GROUP * groups + at
            scale = row_scale * tl.load(scale_at)
            if UP:
                other = row_scale * tl.load(scale_at + N // 2 // GROUP * groups)
                scale = tl.where(tl.arange(0, LINES)[:, None] // 8 % 2 == 0, scale, other)
            product += tl.dot(block, values) * scale

    if UP:
        paired = product.reshape(LINES // 16, 2, 8, PICKS).permute(0, 2, 3, 1)
        gate, up = paired.reshape(LINES // 2, PICKS, 2).split()
        result = gate * tl.sigmoid(gate) * up
        target = out + pick[None, :] * (N // 2) + column + tl.arange(0, LINES // 2)[:, None]
    else:
        result = product
        target = out + pick[None, :] * N + column + tl.arange(0, LINES)[:, None]
    tl.store(target, result.to(out.dtype.element_ty), real[None, :], eviction_policy=KEEP)


@triton.jit
def _multiply(  # type: ignore[no-untyped-def]
    matrices, matrix_scales, x, x_scales, out, counts, picks, records,
    COUNT: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr, K: tl.constexpr,
    CAPACITY: tl.constexpr, BLOCK_E: tl.constexpr, UP: tl.constexpr,
    PICKS: tl.constexpr, FEW: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr,
    STAGES: tl.constexpr, KEEP: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """out[pick] = matrices[expert] @ the pick's row, for `matrices` of [COUNT * N, DEPTH]."""
    experts = tl.arange(0, BLOCK_E)
    counted = tl.load(counts + experts * COUNT_STRIDE, experts < COUNT, other=0)
    counted = tl.minimum(counted, CAPACITY)
    ends = tl.cumsum(tl.cdiv(counted, PICKS)) * (N // LINES)
    keys, total = ends.to(tl.int64) << 32 | (experts << 16 | counted), tl.max(ends)

    # In 16 bits the second product follows the first directly. It then starts on experts that
    # the first has finished, so that the memory stays busy between the two.
    overlaps: tl.constexpr = EARLY and x_scales is None
    if overlaps and not UP:
        gdc_launch_dependents()
    else:
        after_previous(EARLY)

    for work in range(tl.program_id(0), total, tl.num_programs(0)):
        expert, count, pick_tile, tile = _find(keys, work, N // LINES, PICKS)
        written = counts + expert * COUNT_STRIDE + WRITTEN
        if overlaps and not UP:  # noqa: SIM102  (the first test is made while compiling)
            if tl.atomic_add(written, 0, sem="acquire") < count * DEPTH:
                gdc_wait()
        own, left = picks + expert * CAPACITY + pick_tile * PICKS, count - pick_tile * PICKS
        if FEW < PICKS and left <= FEW:
            _multiply_tile(
                matrices, matrix_scales, x, x_scales, out, own, records, expert, tile, left,
                N, DEPTH, K, UP, FEW, LINES, STEP, STAGES, KEEP,
            )  # fmt: skip
        else:
            _multiply_tile(
                matrices, matrix_scales, x, x_scales, out, own, records, expert, tile, left,
                N, DEPTH, K, UP, PICKS, LINES, STEP, STAGES, KEEP,
            )  # fmt: skip
        if overlaps and UP:
            tl.debug_barrier()
            tl.atomic_add(written, tl.minimum(left, PICKS) * (LINES // 2), sem="release")


def _launch(
    batch: Batch, tokens: int, tile: Tile, matrices: torch.Tensor, scales: torch.Tensor | None,
    x: Rows, out: torch.Tensor, *, up: bool,
) -> None:  # fmt: skip
    count, height, depth = matrices.shape
    lines, step = math.gcd(tile.lines, height), math.gcd(tile.step, depth)
    tile, picks = tile._replace(step=step).for_depth(depth), tokens * batch.top_k
    items = min(picks, count + picks // tile.picks) * (height // lines)
    described = TensorDescriptor.from_tensor(matrices.view(-1, depth), [lines, step])
    _multiply[(min(items, tile.waves * backend_of(batch.device).multiprocessors or items),)](
        described, scales, *x, out, batch.counts, batch.picks, batch.records,
        count, height, depth, batch.top_k, batch.capacity, triton.next_power_of_2(count), up,
        tile.picks, tile.few, lines, step, tile.stages, "evict_last" if tile.keep else "",
        num_warps=tile.warps, num_stages=tile.stages, **batch.early,
    )  # fmt: skip


def multiply(
    batch: Batch, layer: ExpertWeights, x: Rows, active: Rows, parts: torch.Tensor,
    tokens: int, tiles: tuple[Tile, Tile],
) -> None:  # fmt: skip
    """As `fused_large.multiply`, for at most `tokens` tokens."""
    (count, _, width), scales = layer.down.shape, weight_scales(layer)
    wide = batch.scratch("active", batch.dtype, batch.top_k, width)
    _launch(batch, tokens, tiles[0], layer.up, scales[0], x, wide, up=True)
    if active[1] is not None:
        picks, groups = tokens * batch.top_k, width // GROUP.value
        quantise_activations[(triton.cdiv(picks * groups, 32),)](
            wide, batch.ids, *active, picks, count, groups, 32, **batch.early
        )
    _launch(batch, tokens, tiles[1], layer.down, scales[1], active, parts, up=False)
