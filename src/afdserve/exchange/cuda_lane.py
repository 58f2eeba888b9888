"""A mailbox driven by a CUDA stream: two kernels and a stream wait, all fit for graph capture."""

import torch
import triton
import triton.language as tl

from afdserve.exchange import mailbox
from afdserve.exchange.doorbell import Doorbell
from afdserve.exchange.lane import Lane
from afdserve.exchange.mailbox import Mailbox

MAX_PROGRAMS = 512

# The lane's own words in device memory. A graph replays fixed arguments, so whatever changes
# between replays is read from here.
LAST_REQUEST = tl.constexpr(0)
ARRIVED = tl.constexpr(1)
PADDING = tl.constexpr(2)

TOKEN_BITS = tl.constexpr(mailbox.TOKEN_BITS)
TOKEN_MASK = tl.constexpr(mailbox.tokens_of(-1))
SEQUENCE_SHIFT = tl.constexpr(mailbox.SEQUENCE_SHIFT)


@triton.jit(do_not_specialize=["layer", "first", "rows", "tokens"])
def _post(  # type: ignore[no-untyped-def]
    hidden, ids, weights, lane_hidden, lane_ids, lane_weights, request, wake, state,
    layer, first, rows, tokens,
    H: tl.constexpr, K: tl.constexpr, SHARDS: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_SHARDS: tl.constexpr,
):  # fmt: skip
    program, programs = tl.program_id(0), tl.num_programs(0)
    padding = tl.load(state + PADDING)
    real = tl.where((padding >> 32) == tokens, padding & 0x7FFFFFFF, tokens)
    count = tl.minimum(tl.maximum(real - first, 0), rows)
    h, k = tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_K)
    row = program.to(tl.int64)
    while row < count:
        source = first + row
        tl.store(lane_hidden + row * H + h, tl.load(hidden + source * H + h, h < H), h < H)
        tl.store(lane_ids + row * K + k, tl.load(ids + source * K + k, k < K), k < K)
        tl.store(lane_weights + row * K + k, tl.load(weights + source * K + k, k < K), k < K)
        row += programs
    if program == 0:
        shard = tl.arange(0, BLOCK_SHARDS)
        tl.store(wake + shard, 0, shard < SHARDS)

    # The last program to arrive publishes, so whoever sees the request sees all of its rows.
    tl.debug_barrier()
    if tl.atomic_add(state + ARRIVED, 1, sem="acq_rel", scope="sys") == programs - 1:
        tl.store(state + ARRIVED, 0)
        sequence = (tl.load(state + LAST_REQUEST) >> SEQUENCE_SHIFT) + 1
        word = (sequence << SEQUENCE_SHIFT) | (layer.to(tl.int64) << TOKEN_BITS) | count
        tl.debug_barrier()
        tl.store(state + LAST_REQUEST, word)
        tl.store(request, word)


@triton.jit(do_not_specialize=["first", "rows"])
def _combine(  # type: ignore[no-untyped-def]
    out, ids, answers, stamp, holds, fault, state, first, rows,
    H: tl.constexpr, K: tl.constexpr, SHARDS: tl.constexpr, SLOTS: tl.constexpr,
    EXPERTS: tl.constexpr, CAPACITY: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_SLOTS: tl.constexpr,
):  # fmt: skip
    word = tl.load(state + LAST_REQUEST)
    count = word & TOKEN_MASK
    slots = tl.arange(0, BLOCK_SLOTS)
    stamps = tl.load(stamp + slots, slots < SLOTS, other=0, volatile=True)
    shards = tl.load(holds + slots, slots < SLOTS, other=-1, volatile=True)
    answered = tl.where(stamps == word, shards, -1)
    h, k = tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_K)
    row = tl.program_id(0).to(tl.int64)
    while row < rows:
        experts = tl.load(ids + (first + row) * K + k, (k < K) & (row < count), other=-1)
        total = tl.zeros([BLOCK_H], tl.float32)
        for shard in tl.static_range(SHARDS):
            slot = tl.max(tl.where(answered == shard, slots, -1))
            if slot < 0:
                tl.store(fault, 1)
            low, high = shard * EXPERTS // SHARDS, (shard + 1) * EXPERTS // SHARDS
            defined = tl.max(((experts >= low) & (experts < high)).to(tl.int32)) > 0
            at = answers + (slot.to(tl.int64) * CAPACITY + row) * H + h
            total += tl.load(at, (h < H) & defined & (slot >= 0), other=0.0).to(tl.float32)
        tl.store(out + row * H + h, total.to(out.dtype.element_ty), h < H)
        row += tl.num_programs(0)


class CudaLane(Lane):
    def __init__(self, box: Mailbox, shards: int, device: torch.device) -> None:
        self.box, self.capacity, self.doorbell = box, box.tokens, Doorbell()
        self._shards = shards
        self._state = torch.zeros(3, dtype=torch.int64, device=device)
        self._padding = (0, 0)
        self._ids, self._weights = box.routing(device)
        matrices = box.matrices(device)
        self._hidden, self._answers = matrices[0], matrices[1:]
        control = box.control.on(device)

        def words(at: int, dtype: torch.dtype) -> torch.Tensor:
            return control[at : mailbox.ROUTING_AT].view(dtype)

        self._request = words(mailbox.REQUEST_AT, torch.int64)
        self._fault = words(mailbox.FAULT_AT, torch.int32)
        self._holds = words(mailbox.HOLDS_AT, torch.int32)
        self._wake = words(mailbox.WAKE_AT, torch.int32)
        self._stamp = words(mailbox.STAMP_AT, torch.int64)
        identity = box.identity
        block = triton.next_power_of_2(identity.hidden_size)
        self._sizes = {
            "H": identity.hidden_size,
            "K": identity.top_k,
            "SHARDS": shards,
            "BLOCK_H": block,
            "BLOCK_K": triton.next_power_of_2(identity.top_k),
            "num_warps": min(max(block // 512, 1), 8),
        }
        self._posted: tuple[int, torch.Tensor, int] | None = None

    def set_padding(self, tokens: int, real: int) -> None:
        padding = (tokens, real) if real < tokens else (0, 0)
        if padding != self._padding:
            self._padding = padding
            self._state[PADDING.value :].fill_(padding[0] << 32 | padding[1])

    def post(
        self,
        layer: int,
        hidden: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        rows: range,
    ) -> None:
        _post[(min(len(rows), MAX_PROGRAMS),)](
            hidden, ids, weights, self._hidden, self._ids, self._weights,
            self._request, self._wake, self._state, layer, rows.start, len(rows), len(hidden),
            BLOCK_SHARDS=triton.next_power_of_2(self._shards), **self._sizes,
        )  # fmt: skip
        self._posted = (layer, ids, rows.start)

    def wait(self, out: torch.Tensor) -> None:
        assert self._posted is not None
        (layer, ids, first), self._posted = self._posted, None
        for shard in range(self._shards):
            self._hold_stream(shard, mailbox.wake_value(layer))
        box = self.box
        _combine[(min(len(out), MAX_PROGRAMS),)](
            out, ids, self._answers, self._stamp, self._holds, self._fault, self._state,
            first, len(out), SLOTS=box.slots, EXPERTS=box.identity.experts, CAPACITY=box.tokens,
            BLOCK_SLOTS=triton.next_power_of_2(box.slots), **self._sizes,
        )  # fmt: skip

    def _hold_stream(self, shard: int, value: int) -> None:
        from afdserve.exchange.cuda import wait_for_value

        wait_for_value(self._wake.data_ptr() + 4 * shard, value)
