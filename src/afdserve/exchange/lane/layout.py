"""The memory of a lane, which its attention rank owns and FFN ranks map.

The control block is host memory, so that anyone can watch it without a device call:

    fault               int32   set by a combine that woke without a valid answer
    sent                int64   how many picks the lane has sent to shards
    request[shard]      int64   sequence number, split flag, layer and token count, in one store.
                                The count is 0 for a shard that owns no pick, which need not answer
    route[split][shard] int32   the slot that is asked to answer, in a whole and in a split step
    holds[slot]         int32   the shard of the FFN rank in this slot
    follows[slot]       int32   whether that rank wants to be rung for requests that skip it
    stamp[slot]         int64   the request that this slot's answer belongs to
    wake[shard]         uint8   `wake_value`, written after the stamp. A stream waits for it
    picks, weights      [tokens, top_k] int32 entries of the owner table, and float32

The payload is host or device memory: `hidden` [tokens, hidden_size], and matrices of that shape for
the answers. A slot has one of its own, unless it is *common*. The common slots share `top_k`
matrices, and a token's answer lies in the one numbered like its first pick of that shard. An
answer's row is defined only if the slot's shard owns one of the token's picks. With
`fp8_rows`, `hidden` is quantised, and fills only about half of its matrix.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from afdserve.backends.base import Backend
from afdserve.backends.memory import HostRegion, Region
from afdserve.config import MAX_FFN_RANKS
from afdserve.errors import ProtocolError
from afdserve.exchange.control.messages import MAX_LAYERS, Identity
from afdserve.experts import fp8_row_bytes
from afdserve.placement import owner_of

TOKEN_BITS = 14
LAYER_BITS = (MAX_LAYERS - 1).bit_length()
SPLIT_SHIFT = TOKEN_BITS + LAYER_BITS
SEQUENCE_SHIFT = SPLIT_SHIFT + 1
SEQUENCE_MASK = (1 << (63 - SEQUENCE_SHIFT)) - 1
"""A number comes round again after 20 months at ten thousand requests a second."""
NO_SLOT = -1
WAKE_VALUES = 255

FAULT_AT = 0
SENT_AT = 64
REQUEST_AT = 128
STAMP_AT = REQUEST_AT + 8 * MAX_FFN_RANKS
WAKE_AT = STAMP_AT + 8 * MAX_FFN_RANKS
HOLDS_AT = WAKE_AT + MAX_FFN_RANKS
# The words above, which a GPU uses, share a page. Only hosts use those below.
ROUTE_AT = HOLDS_AT + 4 * MAX_FFN_RANKS
FOLLOWS_AT = ROUTE_AT + 2 * 4 * MAX_FFN_RANKS
ROUTING_AT = 8192


def request_tag(layer: int, *, split: bool) -> int:
    """The bits of a request between its sequence number and its token count."""
    return split << SPLIT_SHIFT | layer << TOKEN_BITS


def next_request(previous: int, layer: int, tokens: int, *, split: bool = False) -> int:
    sequence = ((previous >> SEQUENCE_SHIFT) + 1) & SEQUENCE_MASK
    return sequence << SEQUENCE_SHIFT | request_tag(layer, split=split) | tokens


def layer_of(request: int) -> int:
    return request >> TOKEN_BITS & ((1 << LAYER_BITS) - 1)


def tokens_of(request: int) -> int:
    return request & ((1 << TOKEN_BITS) - 1)


def wake_value(layer: int) -> int:
    return layer % WAKE_VALUES + 1


def dtype_of(identity: Identity) -> torch.dtype:
    return getattr(torch, identity.dtype)


def row_bytes(identity: Identity) -> int:
    return identity.hidden_size * dtype_of(identity).itemsize


def sent_row(identity: Identity, fp8_rows: bool) -> tuple[torch.dtype, int]:
    """The dtype of a request's rows, and the bytes of each."""
    if fp8_rows:
        return torch.uint8, fp8_row_bytes(identity.hidden_size)
    return dtype_of(identity), row_bytes(identity)


def routing_bytes(identity: Identity) -> int:
    """Of one token: an int32 entry and a float32 weight for each of its picks."""
    return 8 * identity.top_k


def rows_needing(shard: int, picks: np.ndarray) -> np.ndarray:
    """For each row of `picks`, whether `shard` owns one of them."""
    return np.asarray((owner_of(picks) == shard).any(1))


def answer_matrices(identity: Identity, slots: int, common: Sequence[int]) -> list[range]:
    """For each slot, the matrices that its answer may lie in."""
    own = [slot for slot in range(slots) if slot not in common]
    matrices = {slot: range(at, at + 1) for at, slot in enumerate(own)}
    shared = range(len(own), len(own) + identity.top_k)
    return [matrices.get(slot, shared) for slot in range(slots)]


class Rows(NamedTuple):
    """A request's tensors on one device: [tokens, hidden_size] and [tokens, top_k].

    A `hidden` of uint8 holds quantised rows, as `experts/cuda/fused_rows.py` lays them out.
    """

    hidden: torch.Tensor
    picks: torch.Tensor
    weights: torch.Tensor
    answer: torch.Tensor


class LaneMemory:
    def __init__(
        self, identity: Identity, tokens: int, slots: int, control: HostRegion, payload: Region,
        common: Sequence[int] = (), *, fp8_rows: bool = False,
    ) -> None:  # fmt: skip
        self._used = self.payload_bytes(identity, tokens, slots, common)
        if payload.size < self._used:
            raise ProtocolError("the lane's payload is smaller than its layout")
        self.identity, self.tokens, self.slots = identity, tokens, slots
        self.common, self.answers = tuple(common), answer_matrices(identity, slots, common)
        self.control, self.payload, self.fp8_rows = control, payload, fp8_rows
        self.on_device = not isinstance(payload, HostRegion)
        view = control.view
        self.fault = view[FAULT_AT : FAULT_AT + 4].cast("i")
        self.sent = view[SENT_AT : SENT_AT + 8].cast("q")
        self.request = view[REQUEST_AT:STAMP_AT].cast("q")
        self.stamp = view[STAMP_AT:WAKE_AT].cast("q")
        self.wake = view[WAKE_AT:HOLDS_AT]
        self.holds = view[HOLDS_AT:ROUTE_AT].cast("i")
        routes = view[ROUTE_AT:FOLLOWS_AT].cast("i")
        self.route = routes[:MAX_FFN_RANKS], routes[MAX_FFN_RANKS:]
        self.follows = view[FOLLOWS_AT : FOLLOWS_AT + 4 * MAX_FFN_RANKS].cast("i")

    @staticmethod
    def control_bytes(identity: Identity, tokens: int) -> int:
        return ROUTING_AT + tokens * routing_bytes(identity)

    @staticmethod
    def payload_bytes(
        identity: Identity, tokens: int, slots: int, common: Sequence[int] = ()
    ) -> int:
        answers = max(own.stop for own in answer_matrices(identity, slots, common))
        return (1 + answers) * tokens * row_bytes(identity)

    @classmethod
    def allocate(
        cls, identity: Identity, tokens: int, slots: int, home: Backend, common: Sequence[int] = (),
        *, fp8_rows: bool = False,
    ) -> "LaneMemory":  # fmt: skip
        """The payload lies in the memory of `home`."""
        control = HostRegion(cls.control_bytes(identity, tokens))
        payload = home.allocate(cls.payload_bytes(identity, tokens, slots, common))
        memory = cls(identity, tokens, slots, control, payload, common, fp8_rows=fp8_rows)
        for words in (*memory.route, memory.holds):
            np.asarray(words).fill(NO_SLOT)
        return memory

    def routing(self, backend: Backend) -> tuple[torch.Tensor, torch.Tensor]:
        """`picks` and `weights` as `backend` addresses them."""
        both = backend.view(self.control)[ROUTING_AT:].view(torch.int32).view(2, self.tokens, -1)
        return both[0], both[1].view(torch.float32)

    def matrices(self, backend: Backend) -> torch.Tensor:
        """[matrices, tokens, hidden_size]: `hidden`, then the answers'."""
        used = backend.view(self.payload)[: self._used].view(dtype_of(self.identity))
        return used.view(-1, self.tokens, self.identity.hidden_size)

    def rows(self, slot: int, backend: Backend) -> Rows:
        """A common slot's `answer` is all of its matrices, to be indexed by `answer_rows`."""
        matrices, own = self.matrices(backend), self.answers[slot]
        answer = matrices[1 + own.start : 1 + own.stop].flatten(0, 1)
        dtype, size = sent_row(self.identity, self.fp8_rows)
        hidden = backend.view(self.payload)[: self.tokens * size].view(dtype).view(self.tokens, -1)
        return Rows(hidden, *self.routing(backend), answer)

    def answer_rows(self, shard: int, tokens: np.ndarray, picks: np.ndarray) -> np.ndarray:
        """Where a common slot has its answers for the `tokens` with these `picks`."""
        return np.asarray((owner_of(picks) == shard).argmax(1) * self.tokens + tokens)

    def asked_slot(self, shard: int, request: int) -> int:
        return self.route[request >> SPLIT_SHIFT & 1][shard]

    def unanswered(self, shard: int, slot: int) -> int | None:
        """The request that is routed to `slot`, and that it has neither answered nor skipped."""
        request = self.request[shard]
        is_new = self.stamp[slot] != request and self.asked_slot(shard, request) == slot
        return request if is_new and request else None

    def answering_slot(self, shard: int, request: int) -> int | None:
        """A slot that holds `shard`'s whole answer to `request`."""
        for slot in range(self.slots):
            if self.stamp[slot] == request and self.holds[slot] == shard:
                return slot
        return None

    def awaits(self, shard: int, request: int) -> bool:
        """Whether `request` needs an answer from `shard`, and has none."""
        return bool(tokens_of(request)) and self.answering_slot(shard, request) is None

    def mark_answered(self, shard: int, slot: int, request: int) -> None:
        """A skipped shard's wake word is dispatch's to write: the lane does not wait to move on."""
        self.stamp[slot] = request
        if tokens_of(request):
            self.mark_awake(shard, request)

    def mark_awake(self, shard: int, request: int) -> None:
        if self.request[shard] == request:
            self.wake[shard] = wake_value(layer_of(request))
