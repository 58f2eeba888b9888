"""A shared lane driven by a device's stream: kernels and a stream wait, all fit for graph capture.

The control block is host memory, which a GPU reaches one slow transaction at a time. So the
kernels that run a program for each row never touch it; a single program does, once each way.
"""

import math

import torch
import triton
import triton.language as tl

from afdserve import placement
from afdserve.backends.cuda.early_launch import after_previous
from afdserve.backends.cuda.fence import system_fence
from afdserve.exchange.lane import layout
from afdserve.exchange.lane.base import LaneContext, Routed, SharedLane
from afdserve.exchange.lane.fp8_rows import quantise_rows
from afdserve.exchange.lane.layout import LaneMemory

# The lane's own words in device memory. A graph replays fixed arguments, so whatever changes
# between replays is read from here.
LAST_REQUEST = tl.constexpr(0)
PADDING = tl.constexpr(1)
SENT = tl.constexpr(2)
CHOSEN = tl.constexpr(3)
"""From here on, for each shard: whether it was asked, and later its answer's first matrix."""

WAKE_VALUES = tl.constexpr(layout.WAKE_VALUES)
SEQUENCE_SHIFT = tl.constexpr(layout.SEQUENCE_SHIFT)
SEQUENCE_MASK = tl.constexpr(layout.SEQUENCE_MASK)
PLACE_BITS = tl.constexpr(placement.PLACE_BITS)
NOBODY = tl.constexpr(placement.NOBODY)
ROUTING_BLOCK = tl.constexpr(1024)
NO_PART = tl.constexpr(2**31 - 1)
WARP = 32
"""A reduction over a whole warp is one instruction, and over fewer threads several."""
COMBINE_REGISTERS = 128
"""Left to itself the compiler takes 32, and then reads a token's answers one after another."""


@triton.jit
def _either(a, b):  # type: ignore[no-untyped-def]
    return a | b


@triton.jit
def _count_real(state, first, rows, tokens):  # type: ignore[no-untyped-def]
    padding = tl.load(state + PADDING)
    real = tl.where((padding >> 32) == tokens, padding & 0x7FFFFFFF, tokens)
    return tl.minimum(tl.maximum(real - first, 0), rows)


@triton.jit(do_not_specialize=["first", "rows", "tokens"])
def _real_rows(out, state, first, rows, tokens, EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    after_previous(EARLY)
    tl.store(out, _count_real(state, first, rows, tokens))


@triton.jit(do_not_specialize=["first"])
def _copy_rows(  # type: ignore[no-untyped-def]
    hidden, lane_hidden, first, H: tl.constexpr, BLOCK_H: tl.constexpr, EARLY: tl.constexpr
):
    after_previous(EARLY)
    row, h = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H)
    tl.store(lane_hidden + row * H + h, tl.load(hidden + (first + row) * H + h, h < H), h < H)


@triton.jit(do_not_specialize=["layer", "tag", "first", "rows", "tokens"])
def _dispatch(  # type: ignore[no-untyped-def]
    ids, weights, owners, picks, lane_picks, lane_weights, request, wake, sent_total, state,
    layer, tag, first, rows, tokens,
    K: tl.constexpr, EXPERTS: tl.constexpr, SHARDS: tl.constexpr, BLOCK_SHARDS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    count, sent_before = _count_real(state, first, rows, tokens), tl.load(state + SENT)
    sequence = ((tl.load(state + LAST_REQUEST) >> SEQUENCE_SHIFT) + 1) & SEQUENCE_MASK
    skip = sequence << SEQUENCE_SHIFT | tag
    shard = tl.arange(0, BLOCK_SHARDS)
    asked = tl.zeros([BLOCK_SHARDS], tl.int32)
    sent = tl.zeros([ROUTING_BLOCK], tl.int32)
    start = rows * 0
    while start < rows * K:
        at = start + tl.arange(0, ROUTING_BLOCK)
        inside, real = at < rows * K, at < count * K
        expert = tl.load(ids + first * K + at, inside, other=-1)
        weight = tl.load(weights + first * K + at, inside)
        known = real & (expert >= 0) & (expert < EXPERTS)
        pick = tl.load(owners + layer * EXPERTS + expert, known, other=NOBODY)
        tl.store(lane_picks + at, pick, real)
        tl.store(lane_weights + at, weight, real)
        tl.store(picks + at, pick, inside)
        owner = pick >> PLACE_BITS
        sent += ((owner != NOBODY) & (owner < SHARDS)).to(tl.int32)
        for word in tl.static_range((SHARDS + 31) // 32):  # The owners, as sets of 32 bits.
            seen = tl.reduce(tl.where(owner >> 5 == word, 1 << (owner & 31), 0), 0, _either)
            asked |= tl.where(shard >> 5 == word, seen >> (shard & 31) & 1, 0)
        start += ROUTING_BLOCK
    tl.store(wake + shard, tl.where(asked != 0, 0, layer % WAKE_VALUES + 1).to(tl.uint8))
    tl.store(state + CHOSEN + shard, asked, shard < SHARDS)

    after_previous(EARLY)
    tl.debug_barrier()
    system_fence()  # Whoever sees the request must see all of its rows.
    tl.store(request + shard, skip | (count * asked), shard < SHARDS)
    tl.store(state + LAST_REQUEST, skip | count)
    sent_after = sent_before + tl.sum(sent)
    tl.store(state + SENT, sent_after)
    tl.store(sent_total, sent_after)


@triton.jit
def _choose_slots(  # type: ignore[no-untyped-def]
    stamp, holds, first_matrices, fault, state,
    SHARDS: tl.constexpr, BLOCK_SHARDS: tl.constexpr, SLOTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    after_previous(EARLY)
    slots, shard = tl.arange(0, BLOCK_SLOTS), tl.arange(0, BLOCK_SHARDS)
    stamps = tl.load(stamp + slots, slots < SLOTS, other=0, volatile=True)
    shards = tl.load(holds + slots, slots < SLOTS, other=-1, volatile=True)
    firsts = tl.load(first_matrices + slots, slots < SLOTS, other=-1)
    asked = tl.load(state + CHOSEN + shard, shard < SHARDS, other=0) != 0
    answered = tl.where(stamps == tl.load(state + LAST_REQUEST), shards, -1)
    first = tl.full([BLOCK_SHARDS], -1, tl.int32)
    for own in tl.static_range(SHARDS):  # A broadcast would repeat the loads from the host.
        first = tl.where(shard == own, tl.max(tl.where(answered == own, firsts, -1)), first)
    missing = tl.max((asked & (first < 0)).to(tl.int32))
    tl.store(state + CHOSEN + shard, tl.where(asked, first, -1), shard < SHARDS)
    tl.store(fault, 1, missing != 0)


@triton.jit
def _combine(  # type: ignore[no-untyped-def]
    out, picks, answers, state,
    H: tl.constexpr, K: tl.constexpr, SHARDS: tl.constexpr, CAPACITY: tl.constexpr,
    COMMON: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Adds a token's answers in the order of their shards. COMMON is the first common matrix."""
    row, h, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_K)
    owners = tl.load(picks + row * K + k, k < K, other=NOBODY) >> PLACE_BITS
    total = tl.zeros([BLOCK_H], tl.float32)
    after_previous(EARLY)
    sent = (owners != NOBODY) & (owners < SHARDS)
    first = tl.load(state + CHOSEN + owners, sent, other=-1).to(tl.int32)
    parts = tl.where(first < 0, NO_PART, owners << 16 | first + tl.where(first == COMMON, k, 0))
    for _ in tl.static_range(min(SHARDS, K)):
        part = tl.min(parts)
        parts = tl.where(parts >> 16 == part >> 16, NO_PART, parts)
        at = answers + ((part & 0xFFFF) * CAPACITY + row) * H + h
        total += tl.load(at, (h < H) & (part != NO_PART), other=0.0).to(tl.float32)
    tl.store(out + row * H + h, total.to(out.dtype.element_ty), h < H)


class StreamLane(SharedLane):
    def __init__(self, context: LaneContext, memory: LaneMemory) -> None:
        super().__init__(context, memory)
        backend = context.backend
        with backend.device:
            self._state = torch.zeros(CHOSEN.value + context.shards, dtype=torch.int64)
            self._picks = torch.zeros(memory.tokens, context.identity.top_k, dtype=torch.int32)
            self._real_rows = torch.zeros(1, dtype=torch.int32)
            self._firsts = torch.tensor([own.start for own in memory.answers], dtype=torch.int32)
        self._padding = (0, 0)
        self._routing = memory.routing(backend)
        self._hidden, self._answers = memory.rows(0, backend).hidden, memory.matrices(backend)[1:]
        control = backend.view(memory.control)

        def words(at: int, dtype: torch.dtype) -> torch.Tensor:
            return control[at : layout.ROUTING_AT].view(dtype)

        self._request = words(layout.REQUEST_AT, torch.int64)
        self._sent = words(layout.SENT_AT, torch.int64)
        self._fault = words(layout.FAULT_AT, torch.int32)
        self._holds = words(layout.HOLDS_AT, torch.int32)
        self._wake = words(layout.WAKE_AT, torch.uint8)
        self._stamp = words(layout.STAMP_AT, torch.int64)
        self._block = triton.next_power_of_2(context.identity.hidden_size)
        # Each wait costs a read from the host, so one takes in several shards' wake bytes.
        # Dispatch fills the bytes after the last shard's, as it does a skipped shard's.
        self._wait_size = 4 if context.shards <= 4 else 8
        self._shards = context.shards, max(triton.next_power_of_2(context.shards), self._wait_size)
        self._layer = 0
        self._early = backend.early_launch

    def set_padding(self, tokens: int, real: int) -> None:
        padding = (tokens, real) if real < tokens else (0, 0)
        if padding != self._padding:
            self._padding = padding
            self._state[PADDING.value].fill_(padding[0] << 32 | padding[1])

    def real_rows(self, batch: Routed, rows: range) -> torch.Tensor:
        sizes = rows.start, len(rows), len(batch.hidden)
        _real_rows[(1,)](self._real_rows, self._state, *sizes, num_warps=1, **self._early)
        return self._real_rows

    def picks(self, count: int) -> torch.Tensor:
        return self._picks[:count]

    def dispatch(self, layer: int, batch: Routed, rows: range) -> None:
        identity = self.context.identity
        if self.memory.fp8_rows:
            quantise_rows(batch.hidden[rows.start : rows.stop], self._hidden, self.context.backend)
        else:
            sizes = rows.start, identity.hidden_size, self._block
            _copy_rows[(len(rows),)](batch.hidden, self._hidden, *sizes, **self._early)
        _dispatch[(1,)](
            batch.ids, batch.weights, self.context.owners, self._picks, *self._routing,
            self._request, self._wake, self._sent, self._state,
            layer, layout.request_tag(layer, split=batch.split), rows.start, len(rows),
            len(batch.hidden), identity.top_k, identity.experts, *self._shards, **self._early,
        )  # fmt: skip
        self._layer = layer

    def combine(self, out: torch.Tensor) -> None:
        context, memory = self.context, self.memory
        identity, wait_for_value = context.identity, context.backend.wait_for_value
        awake = int.from_bytes([layout.wake_value(self._layer)] * self._wait_size, "little")
        words = math.ceil(context.shards / self._wait_size)
        wait_for_value(self._wake.data_ptr(), awake, self._wait_size, words)
        after_wait = self._early | {"launch_pdl": False}  # Nothing may overtake a stream wait.
        _choose_slots[(1,)](
            self._stamp, self._holds, self._firsts, self._fault, self._state, *self._shards,
            memory.slots, max(triton.next_power_of_2(memory.slots), WARP), num_warps=1,
            **after_wait,
        )  # fmt: skip
        if context.halts:
            wait_for_value(self._fault.data_ptr(), 0)
        _combine[(len(out),)](
            out, self._picks, self._answers, self._state, identity.hidden_size, identity.top_k,
            context.shards, memory.tokens, memory.slots - len(memory.common),
            self._block, triton.next_power_of_2(identity.top_k), maxnreg=COMBINE_REGISTERS,
            **(after_wait if context.halts else self._early),
        )  # fmt: skip
