"""The inner loop of `SlotExperts` for packed matrices. It needs no FP8 or FP4 instructions.

Shifts and masks put a code's bits into a float32, which is scaled and rounded to the rows' dtype.
So the tensor cores multiply the weights that the dequantised checkpoint would have in that dtype.
"""

from typing import Any

import triton
import triton.language as tl

from afdserve.experts import packing, quantised

STRIP, MIDDLE = tl.constexpr(packing.STRIP), tl.constexpr(quantised.MIDDLE)


def arguments_for(given: packing.Packing) -> tuple[Any, Any]:
    """`packed_product`'s `packing` and `LAYOUT`."""
    layout, (groups, lanes) = given.layout, given.scales.shape[2:]
    factor_lanes = 0 if given.factors is None else given.factors.shape[-1]
    tensors = given.scales, given.zeros, given.factors
    return tensors, (layout.kind, layout.group, groups, lanes, factor_lanes)


@triton.jit
def _small_float(top, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr):  # type: ignore[no-untyped-def]
    """The number in the highest bits of int32 `top`. Its subnormals stay subnormal on the way."""
    mask: tl.constexpr = -(1 << 31) | ((1 << EXPONENT + MANTISSA) - 1) << 23 - MANTISSA
    bits = (top >> 8 - EXPONENT) & mask
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (128 - (1 << EXPONENT - 1))


@triton.jit
def _scales(stored, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    if KIND == "mxfp4":
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif KIND == "nvfp4":
        scales = _small_float(stored.to(tl.int32) << 24, 4, 3)
    else:
        scales = stored.to(tl.float32)
    return scales


@triton.jit
def _column(words, AT: tl.constexpr, scales, zeros, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """The weights whose codes start at bit AT of the words."""
    if KIND == "int4":
        # 16 + the code. Converting an integer would take the GPU several times as long.
        top = words << 19 - AT if AT < 19 else words >> AT - 19
        weights = (top & 0x00780000 | 0x41800000).to(tl.float32, bitcast=True) * scales - zeros
    elif KIND == "fp8":
        weights = _small_float(words << 24 - AT, 4, 3) * scales
    else:
        weights = _small_float(words << 28 - AT, 2, 1) * scales
    return weights


@triton.jit
def _columns(  # type: ignore[no-untyped-def]
    words, AT: tl.constexpr, APART: tl.constexpr, scales, zeros, KIND: tl.constexpr
):
    """Those at every APART'th bit from AT on. Joining keeps a word's weights in one thread."""
    word_bits: tl.constexpr = 16 if KIND == "fp8" else 32
    if word_bits == APART:
        weights = _column(words, AT, scales, zeros, KIND)
    else:
        weights = tl.join(
            _columns(words, AT, 2 * APART, scales, zeros, KIND),
            _columns(words, AT + APART, 2 * APART, scales, zeros, KIND),
        )
    return weights


@triton.jit
def packed_product(  # type: ignore[no-untyped-def]
    codes, packing, slot, line, rows, real, LAYOUT: tl.constexpr, N: tl.constexpr,
    DEPTH: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """float32 [lines, picks]: a slot's `line`s times those of the `rows` that are `real`.

    The rows must be in the order of the stored columns. If 16 divides N, lines must come in
    aligned runs of eight, or their results be dropped.
    """
    KIND: tl.constexpr = LAYOUT[0]
    GROUP: tl.constexpr = LAYOUT[1]
    GROUPS: tl.constexpr = LAYOUT[2]
    SCALE_LANES: tl.constexpr = LAYOUT[3]
    FACTOR_LANES: tl.constexpr = LAYOUT[4]
    LINES: tl.constexpr = line.shape[0]
    BITS: tl.constexpr = 8 if KIND == "fp8" else 4
    IN_WORD: tl.constexpr = 2 if KIND == "fp8" else 8
    WORDS: tl.constexpr = (DEPTH + STRIP - 1) // STRIP * STRIP // IN_WORD

    strip, lane = slot * ((N + STRIP - 1) // STRIP) + line // STRIP, line % STRIP
    if N % 16 == 0:
        lane = lane // 8 * 8 + tl.arange(0, LINES) % 8
    word, depth = tl.arange(0, STEP // IN_WORD)[None, :], tl.arange(0, STEP)
    first_word, first_block = strip * (WORDS * STRIP) + lane, strip * (GROUPS * STRIP) + lane
    if N % 16 == 0:
        first_word = tl.max_contiguous(tl.multiple_of(first_word, 8), 8)
        first_block = tl.max_contiguous(tl.multiple_of(first_block, 8), 8)
    first_scale = first_block if SCALE_LANES > 1 else strip * GROUPS
    if FACTOR_LANES > 0:
        factors = tl.load(packing[2] + strip * FACTOR_LANES + lane % FACTOR_LANES)[:, None]

    product = tl.zeros([LINES, real.shape[0]], tl.float32)
    for at in tl.range(0, DEPTH, STEP, num_stages=STAGES):
        source = codes + first_word[:, None] + (at // IN_WORD + word) * STRIP
        column, wanted = at + depth, real[:, None]
        if DEPTH % STEP == 0:
            words = tl.load(source)
        else:
            words = tl.load(source, at // IN_WORD + word < WORDS, other=0)
            wanted &= column[None, :] < DEPTH
        values = tl.load(rows[:, None] + column[None, :], wanted, other=0.0)

        first = at if GROUPS == 1 or GROUP % STEP == 0 else at + word * IN_WORD
        group = tl.minimum(first // GROUP, GROUPS - 1)
        scales = _scales(tl.load(packing[0] + first_scale[:, None] + group * SCALE_LANES), KIND)
        if FACTOR_LANES > 0:
            scales *= factors
        zeros = MIDDLE
        if packing[1] is not None:
            zeros = tl.load(packing[1] + first_block[:, None] + group * STRIP)
        block = _columns(words.to(tl.int32), 0, BITS, scales, (16.0 + zeros) * scales, KIND)
        # Rounding before the reshape makes Triton 3.6 fail for sm_100.
        product = tl.dot(block.reshape(LINES, STEP).to(values.dtype), values.T, product)
    return product
