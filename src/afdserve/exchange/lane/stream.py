"""A mailbox driven by a CUDA stream: kernels and a stream wait, all fit for graph capture.

The control block is host memory, which a GPU reaches one slow transaction at a time. So the
kernels that run a program for each row never touch it; a single program does, once each way.
"""

import torch
import triton
import triton.language as tl

from afdserve.backends.cuda.early_launch import after_previous, early_launch
from afdserve.exchange.lane import layout as mailbox
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.host import Lane
from afdserve.exchange.lane.layout import Mailbox

# The lane's own words in device memory. A graph replays fixed arguments, so whatever changes
# between replays is read from here.
LAST_REQUEST = tl.constexpr(0)
PADDING = tl.constexpr(1)
FENCE = tl.constexpr(2)
CHOSEN = tl.constexpr(3)
"""From here on, the slot that answered for each shard."""

TOKEN_BITS = tl.constexpr(mailbox.TOKEN_BITS)
TOKEN_MASK = tl.constexpr(mailbox.tokens_of(-1))
SEQUENCE_SHIFT = tl.constexpr(mailbox.SEQUENCE_SHIFT)
ROUTING_BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["first"])
def _copy_rows(  # type: ignore[no-untyped-def]
    hidden, lane_hidden, first, H: tl.constexpr, BLOCK_H: tl.constexpr, EARLY: tl.constexpr
):
    after_previous(EARLY)
    row, h = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H)
    tl.store(lane_hidden + row * H + h, tl.load(hidden + (first + row) * H + h, h < H), h < H)


@triton.jit(do_not_specialize=["layer", "first", "rows", "tokens"])
def _publish(  # type: ignore[no-untyped-def]
    ids, weights, lane_ids, lane_weights, request, wake, state, layer, first, rows, tokens,
    K: tl.constexpr, SHARDS: tl.constexpr, BLOCK_SHARDS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    padding = tl.load(state + PADDING)
    real = tl.where((padding >> 32) == tokens, padding & 0x7FFFFFFF, tokens)
    count = tl.minimum(tl.maximum(real - first, 0), rows)
    sequence = (tl.load(state + LAST_REQUEST) >> SEQUENCE_SHIFT) + 1
    word = (sequence << SEQUENCE_SHIFT) | (layer.to(tl.int64) << TOKEN_BITS) | count
    start = count * 0
    while start < count * K:
        at = start + tl.arange(0, ROUTING_BLOCK)
        inside = at < count * K
        tl.store(lane_ids + at, tl.load(ids + first * K + at, inside), inside)
        tl.store(lane_weights + at, tl.load(weights + first * K + at, inside), inside)
        start += ROUTING_BLOCK
    shard = tl.arange(0, BLOCK_SHARDS)
    tl.store(wake + shard, 0, shard < SHARDS)

    after_previous(EARLY)
    # A system-wide fence, so that whoever sees the request sees all of its rows.
    tl.debug_barrier()
    tl.atomic_xchg(state + FENCE, word, sem="acq_rel", scope="sys")
    tl.store(state + LAST_REQUEST, word)
    tl.store(request, word)


@triton.jit
def _choose_slots(  # type: ignore[no-untyped-def]
    stamp, holds, fault, state,
    SHARDS: tl.constexpr, SLOTS: tl.constexpr, BLOCK_SLOTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    after_previous(EARLY)
    slots = tl.arange(0, BLOCK_SLOTS)
    stamps = tl.load(stamp + slots, slots < SLOTS, other=0, volatile=True)
    shards = tl.load(holds + slots, slots < SLOTS, other=-1, volatile=True)
    answered = tl.where(stamps == tl.load(state + LAST_REQUEST), shards, -1)
    for shard in tl.static_range(SHARDS):
        slot = tl.max(tl.where(answered == shard, slots, -1))
        tl.store(state + CHOSEN + shard, slot)
        tl.store(fault, 1, slot < 0)


@triton.jit(do_not_specialize=["first"])
def _combine(  # type: ignore[no-untyped-def]
    out, ids, answers, state, first,
    H: tl.constexpr, K: tl.constexpr, SHARDS: tl.constexpr, EXPERTS: tl.constexpr,
    CAPACITY: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row, h, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_K)
    sent = row < (tl.load(state + LAST_REQUEST) & TOKEN_MASK)
    experts = tl.load(ids + (first + row) * K + k, (k < K) & sent, other=-1)
    total = tl.zeros([BLOCK_H], tl.float32)
    after_previous(EARLY)
    for shard in tl.static_range(SHARDS):
        slot = tl.load(state + CHOSEN + shard)
        low, high = shard * EXPERTS // SHARDS, (shard + 1) * EXPERTS // SHARDS
        defined = tl.max(((experts >= low) & (experts < high)).to(tl.int32)) > 0
        at = answers + (slot * CAPACITY + row) * H + h
        total += tl.load(at, (h < H) & defined & (slot >= 0), other=0.0).to(tl.float32)
    tl.store(out + row * H + h, total.to(out.dtype.element_ty), h < H)


class CudaLane(Lane):
    def __init__(
        self, box: Mailbox, shards: int, device: torch.device, *, halts: bool = False
    ) -> None:
        """With `halts`, a stream that wakes without its answer stops until the process ends."""
        self._halts = halts
        self.box, self.capacity, self.doorbell = box, box.tokens, Doorbell()
        self._shards = shards
        self._state = torch.zeros(CHOSEN.value + shards, dtype=torch.int64, device=device)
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
        self._block = triton.next_power_of_2(box.identity.hidden_size)
        self._posted: tuple[int, torch.Tensor, int] | None = None
        self._early = early_launch(device)

    def set_padding(self, tokens: int, real: int) -> None:
        padding = (tokens, real) if real < tokens else (0, 0)
        if padding != self._padding:
            self._padding = padding
            self._state[PADDING.value].fill_(padding[0] << 32 | padding[1])

    def post(
        self,
        layer: int,
        hidden: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        rows: range,
    ) -> None:
        identity = self.box.identity
        _copy_rows[(len(rows),)](
            hidden, self._hidden, rows.start, identity.hidden_size, self._block, **self._early
        )
        _publish[(1,)](
            ids, weights, self._ids, self._weights, self._request, self._wake, self._state,
            layer, rows.start, len(rows), len(hidden),
            identity.top_k, self._shards, triton.next_power_of_2(self._shards), **self._early,
        )  # fmt: skip
        self._posted = (layer, ids, rows.start)

    def wait(self, out: torch.Tensor) -> None:
        assert self._posted is not None
        (layer, ids, first), self._posted = self._posted, None
        for shard in range(self._shards):
            self._hold_stream(self._wake.data_ptr() + 4 * shard, mailbox.wake_value(layer))
        box, identity = self.box, self.box.identity
        after_wait = self._early | {"launch_pdl": False}  # Nothing may overtake a stream wait.
        _choose_slots[(1,)](
            self._stamp, self._holds, self._fault, self._state,
            self._shards, box.slots, triton.next_power_of_2(box.slots), num_warps=1,
            **after_wait,
        )  # fmt: skip
        if self._halts:
            self._hold_stream(self._fault.data_ptr(), 0)
        _combine[(len(out),)](
            out, ids, self._answers, self._state, first, identity.hidden_size, identity.top_k,
            self._shards, identity.experts, box.tokens,
            self._block, triton.next_power_of_2(identity.top_k),
            **(after_wait if self._halts else self._early),
        )  # fmt: skip

    def _hold_stream(self, address: int, value: int) -> None:
        from afdserve.backends.cuda.driver import wait_for_value

        wait_for_value(address, value)
