"""A batch of requests as a GPU's kernels see it: a table of addresses in device memory.

Launches take only an upper bound on the tokens. The true count, and where each request's rows
lie, are read from the table, so one captured graph serves any batch up to that bound.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from afdserve.backends import backend_of
from afdserve.backends.cuda.early_launch import after_previous
from afdserve.experts import MAX_BATCH_REQUESTS, fp8_row_bytes
from afdserve.experts.cuda.tiles import LARGE_TILE

# The table has a row for each request. FIRST is the pick that names this shard's first expert.
START, STOP, HIDDEN, PICKS, WEIGHTS, ANSWER, FLAGS, FIRST = map(tl.constexpr, range(8))
COLUMNS = tl.constexpr(8)
IS_FAR = tl.constexpr(1)
"""The request's rows are in another device's memory, or the host's."""
IS_QUANTISED = tl.constexpr(2)
"""Its hidden states are FP8 rows (see `fused_rows`). Only for a bank with `takes_fp8_rows`."""
ROWS = tl.constexpr(MAX_BATCH_REQUESTS)

# Routing makes a record of these for each token. An address is 0 if there is nothing to do.
ROW_AT, ANSWER_AT, ROW_FLAGS = (tl.constexpr(field) for field in range(3))
FIELDS = tl.constexpr(4)

COUNT_STRIDE = tl.constexpr(8)
"""Counters that share a cache sector would be incremented one after another."""
WRITTEN = tl.constexpr(1)
"""Beside an expert's count of picks is a counter for the layer's use, which starts at 0."""
ROUTING_TOKENS = tl.constexpr(4)
"""A program is one warp, whose threads then share their results without a barrier."""
ANSWER_COLUMNS = tl.constexpr(1024)
ANSWER_REGISTERS = 64
"""Left to itself the compiler takes 32, and then reads a token's parts one after another."""


@triton.jit(do_not_specialize=["tokens"])
def _route(  # type: ignore[no-untyped-def]
    table, records, ids, weights, counts, picks, progress, tokens,
    COUNT: tl.constexpr, K: tl.constexpr, ROW_BYTES: tl.constexpr, CAPACITY: tl.constexpr,
    FP8_ROW_BYTES: tl.constexpr, PROGRESS: tl.constexpr, BLOCK_K: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Routing is in host memory, so it is read for several tokens at once, in few transactions."""
    after_previous(EARLY)
    if tl.program_id(0) == 0:
        tl.store(progress + tl.arange(0, PROGRESS), 0)
    token = tl.program_id(0) * ROUTING_TOKENS + tl.arange(0, ROUTING_TOKENS)[:, None]
    rows, k = tl.arange(0, ROWS)[None, :] * COLUMNS, tl.arange(0, BLOCK_K)[None, :]
    later = token < tl.load(table + rows + STOP).to(tl.int32)
    found = tl.min(tl.where(later, rows, ROWS * COLUMNS), axis=1)[:, None]
    entry, owned = table + found % (ROWS * COLUMNS), found < ROWS * COLUMNS
    real = owned & (k < K)
    row = token - tl.load(entry + START)
    lane_picks = tl.load(entry + PICKS).to(tl.pointer_type(tl.int32))
    lane_weights = tl.load(entry + WEIGHTS).to(tl.pointer_type(tl.float32))
    flags, first = tl.load(entry + FLAGS), tl.load(entry + FIRST).to(tl.int32)
    stride = tl.where((flags & IS_QUANTISED) != 0, FP8_ROW_BYTES, ROW_BYTES)
    row_at = tl.load(entry + HIDDEN) + row * stride
    answer_at = tl.load(entry + ANSWER) + row * ROW_BYTES
    expert = tl.load(lane_picks + row * K + k, real, other=-1) - first
    weight = tl.load(lane_weights + row * K + k, real, other=0.0)

    held, pick = (expert >= 0) & (expert < COUNT), token * K + k
    place = tl.atomic_add(counts + expert * COUNT_STRIDE, 1, held, sem="relaxed")
    held &= place < CAPACITY  # Only a peer that repeats an id within a token gets this far.
    tl.store(picks + expert * CAPACITY + place, pick, held)
    tl.store(ids + pick, tl.where(held, expert, COUNT), (token < tokens) & (k < K))
    tl.store(weights + pick, tl.where(held, weight, 0.0), (token < tokens) & (k < K))
    record, needed = records + token * FIELDS, tl.max(held.to(tl.int32), axis=1)[:, None] > 0
    tl.store(record + ROW_AT, tl.where(needed, row_at, 0), token < tokens)
    tl.store(record + ANSWER_AT, tl.where(needed, answer_at, 0), token < tokens)
    tl.store(record + ROW_FLAGS, flags, token < tokens)


@triton.jit
def _gather(  # type: ignore[no-untyped-def]
    records, hidden, H: tl.constexpr, BLOCK_H: tl.constexpr, ALL: tl.constexpr, EARLY: tl.constexpr
):
    after_previous(EARLY)
    token, h = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H)
    record = records + token * FIELDS
    row_at, far = tl.load(record + ROW_AT), tl.load(record + ROW_FLAGS) & IS_FAR
    if ALL or ((far != 0) & (row_at != 0)):
        row, copy = tl.multiple_of(row_at.to(hidden.dtype), 16), hidden + token * H
        tl.store(copy + h, tl.load(row + h, (row_at != 0) & (h < H), other=0.0), h < H)
        tl.debug_barrier()
        tl.store(record + ROW_AT, copy.to(tl.int64))


@triton.jit
def _answer(  # type: ignore[no-untyped-def]
    records, parts, ids, weights, counts, load,
    COUNT: tl.constexpr, H: tl.constexpr, PARTS: tl.constexpr, BLOCK_E: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    h = tl.program_id(1) * ANSWER_COLUMNS + tl.arange(0, ANSWER_COLUMNS)
    answer_at = tl.load(records + token * FIELDS + ANSWER_AT)
    held = ()
    for part in tl.static_range(PARTS):
        is_held = True if ids is None else tl.load(ids + token * PARTS + part) < COUNT
        held += (is_held,)  # type: ignore[assignment]
    after_previous(EARLY)
    total = tl.zeros([ANSWER_COLUMNS], tl.float32)
    for part in tl.static_range(PARTS):
        pick, defined = token * PARTS + part, (h < H) & held[part]
        weight = 1.0 if ids is None else tl.load(weights + pick)
        values = tl.load(parts + pick * H + h, defined, other=0.0, eviction_policy="evict_first")
        total += weight * values.to(tl.float32)
    answer = tl.multiple_of(answer_at.to(parts.dtype), 16)
    tl.store(answer + h, total.to(parts.dtype.element_ty), (answer_at != 0) & (h < H))
    if (token == 0) & (tl.program_id(1) == 0):
        expert = tl.arange(0, BLOCK_E)
        count = tl.atomic_xchg(counts + expert * COUNT_STRIDE, 0, expert < COUNT, sem="relaxed")
        tl.atomic_add(load + expert, count.to(tl.int64), expert < COUNT, sem="relaxed")
        tl.store(counts + expert * COUNT_STRIDE + WRITTEN, 0, expert < COUNT)


class Batch:
    """The buffers that all layers share. A layer calls `route` first and `answer` last.

    `experts` is how many the shard holds. Picks are numbered `token * top_k + k`.
    """

    def __init__(
        self,
        experts: int,
        hidden_size: int,
        top_k: int,
        dtype: torch.dtype,
        capacity: int,
        device: torch.device,
    ) -> None:
        self.experts, self.hidden_size, self.top_k = experts, hidden_size, top_k
        self.dtype, self.capacity, self.device = dtype, capacity, device
        self.early = backend_of(device).early_launch
        self._scratch: dict[object, torch.Tensor] = {}
        with device:
            self.table = torch.zeros(MAX_BATCH_REQUESTS, COLUMNS.value, dtype=torch.int64)
            self.records = torch.zeros(capacity, FIELDS.value, dtype=torch.int64)
            self.hidden = torch.zeros(capacity, hidden_size, dtype=dtype)
            self.ids = torch.zeros(capacity, top_k, dtype=torch.int32)
            self.weights = torch.zeros(capacity, top_k, dtype=torch.float32)
            self.counts = torch.zeros(experts, COUNT_STRIDE.value, dtype=torch.int32)
            self.picks = torch.zeros(experts, capacity, dtype=torch.int32)
            tiles = experts + capacity * top_k // LARGE_TILE
            self.progress = torch.zeros(triton.next_power_of_2(1 + tiles), dtype=torch.int32)
            """For `fused_large`: its count of items, and one for each tile. `route` clears them."""
            self.load = torch.zeros(experts, dtype=torch.int64)
            """The picks of each expert, over all batches."""

    def scratch(self, name: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        """A buffer with an entry of `shape` for each token. It is made on first use, and stays."""
        if (key := (name, dtype, shape)) not in self._scratch:
            self._scratch[key] = torch.zeros(self.capacity, *shape, dtype=dtype, device=self.device)
        return self._scratch[key]

    def table_for(self, requests: Sequence[Sequence[torch.Tensor]]) -> torch.Tensor:
        """A table for requests on this device, each as (hidden, places, weights, answer)."""
        table, start = torch.zeros_like(self.table, device="cpu"), 0
        for row, parts in zip(table, requests, strict=False):
            stop = start + len(parts[0])
            row[: FLAGS.value] = torch.tensor([start, stop, *(part.data_ptr() for part in parts)])
            start = stop
        return table.to(self.device)

    def route(self, tokens: int) -> None:
        """Fill `records`, `ids` and `weights` (see `ExpertLayer`), and each expert's `picks`."""
        _route[(triton.cdiv(tokens, ROUTING_TOKENS.value),)](
            self.table, self.records, self.ids, self.weights, self.counts, self.picks,
            self.progress, tokens, self.experts, self.top_k, self.hidden[0].nbytes, self.capacity,
            fp8_row_bytes(self.hidden_size), len(self.progress),
            triton.next_power_of_2(self.top_k), num_warps=1, **self.early,
        )  # fmt: skip

    def gather(self, tokens: int, *, only_far: bool) -> None:
        """Copy rows to `hidden`, and point their records there."""
        size = self.hidden_size
        _gather[(tokens,)](
            self.records, self.hidden, size, triton.next_power_of_2(size), not only_far,
            **self.early,
        )  # fmt: skip

    def answer(self, parts: torch.Tensor) -> None:
        """Write to the lanes, for the tokens that have a pick here.

        `parts` is each token's sum, or each pick's unweighted output.
        """
        by_pick, count = parts.dim() == 3, self.experts
        _answer[(len(parts), triton.cdiv(self.hidden_size, ANSWER_COLUMNS.value))](
            self.records, parts, self.ids if by_pick else None, self.weights, self.counts,
            self.load, count, self.hidden_size, self.top_k if by_pick else 1,
            triton.next_power_of_2(count), maxnreg=ANSWER_REGISTERS, **self.early,
        )  # fmt: skip

    def through(self, layer: Callable[..., torch.Tensor], tokens: int) -> None:
        """Serve the batch with an `ExpertLayer`, which needs its rows side by side."""
        self.route(tokens)
        self.gather(tokens, only_far=False)
        answers = layer(self.hidden[:tokens], self.ids[:tokens], self.weights[:tokens])
        self.answer(answers.contiguous())
