"""The kernels of `SlotExperts`. A pick is numbered `token * top_k + k`.

The weights are the left operand of the products, because the tensor cores want 64 rows there and
accept 16 columns, and an expert often has only a few tokens.
"""

import triton
import triton.language as tl

from afdserve.backends.cuda.early_launch import after_previous
from afdserve.experts import reference
from afdserve.experts.cuda.packed_kernels import packed_product

# An expert's record: where its picks start in the grouped order, how many they are, and its slot.
START, COUNT, SLOT = (tl.constexpr(field) for field in range(3))
FIELDS = tl.constexpr(4)
SUM_COLUMNS = tl.constexpr(1024)
UNGATED = tl.constexpr(reference.UNGATED)


@triton.jit(do_not_specialize=["total"], do_not_specialize_on_alignment=["entries"])
def group_picks(  # type: ignore[no-untyped-def]
    picks, entries, groups, order, total,
    FIRST: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program for each expert lists its picks in `order`, after those of lower slots."""
    after_previous(EARLY)
    entry, lane = tl.load(entries + tl.program_id(0)), tl.arange(0, BLOCK)
    end = tl.where(entry >= FIRST, total, 0)
    lower = tl.zeros([BLOCK], tl.int32)
    for at in range(0, end, BLOCK):
        pick = tl.load(picks + at + lane, at + lane < total, other=-1)
        lower += ((pick >= FIRST) & (pick < entry)).to(tl.int32)
    start, count = tl.sum(lower), end * 0
    for at in range(0, end, BLOCK):
        own = tl.load(picks + at + lane, at + lane < total, other=-1) == entry
        tl.store(order + start + count + tl.cumsum(own.to(tl.int32)) - 1, at + lane, own)
        count += tl.sum(own.to(tl.int32))
    group = groups + tl.program_id(0) * FIELDS
    tl.store(group + START, start)
    tl.store(group + COUNT, count)
    tl.store(group + SLOT, entry - FIRST)


@triton.jit
def reorder_rows(  # type: ignore[no-untyped-def]
    x, picks, orders, out,
    FIRST: tl.constexpr, K: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """out[pick] = x[pick // K][orders[slot]], for activation order. With K = 1, `out` may be `x`.

    Gathering inside the product is slow, and on Hopper Triton 3.6 gets it wrong from 32 picks on.
    """
    after_previous(EARLY)
    pick, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slot = tl.load(picks + pick).to(tl.int64) - FIRST
    wanted = (slot >= 0) & (column < DEPTH)
    source = tl.load(orders + slot * DEPTH + column, wanted, other=0)
    values = tl.load(x + pick // K * DEPTH + source, wanted)
    tl.debug_barrier()
    tl.store(out + pick * DEPTH + column, values, wanted)


@triton.jit
def _activate(gate, up, ACTIVATION: tl.constexpr):  # type: ignore[no-untyped-def]
    if ACTIVATION == "silu":
        result = gate * tl.sigmoid(gate) * up
    elif ACTIVATION == "gelu":
        result = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476)) * up
    elif ACTIVATION == "gelu_tanh":
        result = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    elif ACTIVATION == "swiglustep":
        result = tl.minimum(gate * tl.sigmoid(gate), 7.0) * tl.clamp(up, -7.0, 7.0)
    else:
        tl.static_assert(ACTIVATION == "swigluoai")
        gate = tl.minimum(gate, 7.0)
        result = gate * tl.sigmoid(1.702 * gate) * (tl.clamp(up, -7.0, 7.0) + 1)
    return result


@triton.jit
def _multiply_tile(  # type: ignore[no-untyped-def]
    matrices, biases, x, weights, out, order, slot, tile, count,
    N: tl.constexpr, DEPTH: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr,
    PICKS: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
    KEEP: tl.constexpr, packing, LAYOUT: tl.constexpr,
):  # fmt: skip
    """One tile of a slot's lines, times the rows of the first `count` picks of `order`."""
    real, line, depth = tl.arange(0, PICKS) < count, tl.arange(0, LINES), tl.arange(0, STEP)
    pick = tl.load(order + tl.arange(0, PICKS), real, other=0).to(tl.int64)
    row = pick // K
    if ACTIVATION is None or ACTIVATION == UNGATED:
        line = tl.minimum(tile * LINES + line, N - 1)
    else:
        # Gate and up are read in alternating eights, which puts each pair in one thread.
        is_up = line // 8 % 2
        unit = tl.minimum(tile * (LINES // 2) + line // 16 * 8 + line % 8, N // 2 - 1)
        line = 2 * unit + is_up if ACTIVATION == "swigluoai" else unit + is_up * (N // 2)
    if LAYOUT is not None:
        read = line
        if ACTIVATION == "swigluoai":  # Packed lines are read fastest in their own order.
            read = tl.minimum(tile * LINES + tl.arange(0, LINES), N - 1)
        product = packed_product(
            matrices, packing, slot, read, x + row * DEPTH, real, LAYOUT, N, DEPTH, STEP, STAGES
        )
        if ACTIVATION == "swigluoai":
            product = (
                product.reshape(LINES // 16, 8, 2, PICKS).permute(0, 2, 1, 3).reshape(LINES, PICKS)
            )
    else:
        left = matrices + slot * (N * DEPTH) + (line[:, None] * DEPTH + depth[None, :])
        right = x + row[:, None] * DEPTH + depth[None, :]

        product = tl.zeros([LINES, PICKS], tl.float32)
        for at in tl.range(0, DEPTH, STEP, num_stages=STAGES):
            if DEPTH % STEP == 0:
                block = tl.load(left + at)
                values = tl.load(right + at, real[:, None], other=0.0)
            else:
                inside = depth[None, :] < DEPTH - at
                block = tl.load(left + at, inside, other=0.0)
                values = tl.load(right + at, real[:, None] & inside, other=0.0)
            product = tl.dot(block, values.T, product)
    if weights is not None:
        product *= tl.load(weights + pick)[None, :]
    if biases is not None:
        product += tl.load(biases + slot * N + line).to(tl.float32)[:, None]

    if ACTIVATION == UNGATED:
        product = tl.where(product < 0, 0.0, product * product)
    if ACTIVATION is None or ACTIVATION == UNGATED:
        size: tl.constexpr = N
        result, column = product, tile * LINES + tl.arange(0, LINES)[:, None]
    else:
        size: tl.constexpr = N // 2  # type: ignore[no-redef]
        paired = product.reshape(LINES // 16, 2, 8, PICKS).permute(0, 2, 3, 1)
        gate, up = paired.reshape(LINES // 2, PICKS, 2).split()
        result = _activate(gate, up, ACTIVATION)
        column = tile * (LINES // 2) + tl.arange(0, LINES // 2)[:, None]
    target, wanted = out + pick[None, :] * size + column, real[None, :] & (column < size)
    tl.store(target, result.to(out.dtype.element_ty), wanted, eviction_policy=KEEP)


@triton.jit
def multiply(  # type: ignore[no-untyped-def]
    matrices, biases, x, weights, out, groups, order,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr,
    K: tl.constexpr, ACTIVATION: tl.constexpr, PICKS: tl.constexpr, FEW: tl.constexpr,
    LINES: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr, KEEP: tl.constexpr,
    packing, LAYOUT: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """out[pick] = matrices[slot] @ row * weights[pick] + biases[slot], each [N] of [N, DEPTH].

    K picks share a row. An `ACTIVATION` with a gate halves the result. Without one, `groups` must
    be older than the kernel before this one. Packed matrices have a `packing` and a `LAYOUT`.
    """
    if ACTIVATION is not None:
        after_previous(EARLY)
    line_tiles: tl.constexpr = (N + LINES - 1) // LINES
    experts = tl.arange(0, BLOCK_E)
    counts = tl.load(groups + experts * FIELDS + COUNT, experts < EXPERTS, other=0)
    ends = tl.cumsum(tl.cdiv(counts, PICKS)) * line_tiles
    keys, total = ends.to(tl.int64) << 32 | experts, tl.max(ends)
    if ACTIVATION is None:
        after_previous(EARLY)

    for work in range(tl.program_id(0), total, tl.num_programs(0)):
        key = tl.min(tl.where((keys >> 32) > work, keys, 1 << 62))
        group = groups + key.to(tl.int32) * FIELDS
        count, slot = tl.load(group + COUNT), tl.load(group + SLOT).to(tl.int64)
        # Items that read the same weights are neighbours, so all but the first hit the L2 cache.
        pick_tiles = tl.cdiv(count, PICKS)
        item = work - (key >> 32).to(tl.int32) + pick_tiles * line_tiles
        done, tile = item % pick_tiles * PICKS, item // pick_tiles
        own, left = order + tl.load(group + START) + done, count - done
        if FEW < PICKS and left <= FEW:
            _multiply_tile(
                matrices, biases, x, weights, out, own, slot, tile, left,
                N, DEPTH, K, ACTIVATION, FEW, LINES, STEP, STAGES, KEEP, packing, LAYOUT,
            )  # fmt: skip
        else:
            _multiply_tile(
                matrices, biases, x, weights, out, own, slot, tile, left,
                N, DEPTH, K, ACTIVATION, PICKS, LINES, STEP, STAGES, KEEP, packing, LAYOUT,
            )  # fmt: skip


@triton.jit
def sum_picks(  # type: ignore[no-untyped-def]
    parts, picks, weights, out,
    FIRST: tl.constexpr, H: tl.constexpr, K: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    after_previous(EARLY)
    token = tl.program_id(0).to(tl.int64)
    h = tl.program_id(1) * SUM_COLUMNS + tl.arange(0, SUM_COLUMNS)
    total = tl.zeros([SUM_COLUMNS], tl.float32)
    for k in tl.static_range(K):
        pick = token * K + k
        held = tl.load(picks + pick) >= FIRST
        part = tl.load(parts + pick * H + h, held & (h < H), 0.0, eviction_policy="evict_first")
        weight = 1.0 if weights is None else tl.load(weights + pick, held, other=0.0)
        total += weight * part.to(tl.float32)
    tl.store(out + token * H + h, total.to(out.dtype.element_ty), h < H)
