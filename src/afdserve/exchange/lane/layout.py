"""The memory layout of a lane, which its attention rank owns and FFN ranks map.

The control block is host memory, so that anyone can watch it without a device call:

    request          int64   sequence number, layer and token count, published in one store
    fault            int32   set by a combine step that woke without a valid answer
    route[shard]     int32   the slot that is asked to answer for this shard
    holds[slot]      int32   the shard of the FFN rank in this slot
    stamp[slot]      int64   the request that this slot's answer belongs to
    wake[shard]      int32   layer + 1, written after the stamp; the word that a stream waits on
    ids, weights     [tokens, top_k] int32 and float32

The payload is host or device memory: `hidden` [tokens, hidden_size], and an answer of that shape
for each slot. An answer's row is defined only if the token has an expert in the slot's shard.
"""

from typing import NamedTuple

import numpy as np
import torch

from afdserve.backends.memory import HostRegion, Region
from afdserve.config import MAX_FFN_RANKS
from afdserve.errors import ProtocolError
from afdserve.exchange.control.messages import MAX_LAYERS, Identity

TOKEN_BITS = 14
LAYER_BITS = (MAX_LAYERS - 1).bit_length()
SEQUENCE_SHIFT = TOKEN_BITS + LAYER_BITS
NO_SLOT = -1

REQUEST_AT = 0
FAULT_AT = 64
ROUTE_AT = 128
HOLDS_AT = ROUTE_AT + 4 * MAX_FFN_RANKS
WAKE_AT = HOLDS_AT + 4 * MAX_FFN_RANKS
STAMP_AT = WAKE_AT + 4 * MAX_FFN_RANKS
ROUTING_AT = 4096


def next_request(previous: int, layer: int, tokens: int) -> int:
    """Forty bits of sequence number last three years at ten thousand requests a second."""
    sequence = (previous >> SEQUENCE_SHIFT) + 1
    return (sequence << SEQUENCE_SHIFT | layer << TOKEN_BITS | tokens) & ((1 << 63) - 1)


def layer_of(request: int) -> int:
    return request >> TOKEN_BITS & ((1 << LAYER_BITS) - 1)


def tokens_of(request: int) -> int:
    return request & ((1 << TOKEN_BITS) - 1)


def wake_value(layer: int) -> int:
    return layer + 1


def dtype_of(identity: Identity) -> torch.dtype:
    return getattr(torch, identity.dtype)


def row_bytes(identity: Identity) -> int:
    return identity.hidden_size * dtype_of(identity).itemsize


def routing_bytes(identity: Identity) -> int:
    """Of one token: an int32 id and a float32 weight for each of its experts."""
    return 8 * identity.top_k


def rows_needing(experts: range, ids: np.ndarray) -> np.ndarray:
    """For each row of `ids`, whether it names one of `experts`."""
    return np.asarray(((ids >= experts.start) & (ids < experts.stop)).any(1))


class Rows(NamedTuple):
    """A request's tensors on one device: [tokens, hidden_size] and [tokens, top_k]."""

    hidden: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    answer: torch.Tensor


class Mailbox:
    def __init__(
        self, identity: Identity, tokens: int, slots: int, control: HostRegion, payload: Region
    ) -> None:
        if payload.size < self.payload_bytes(identity, tokens, slots):
            raise ProtocolError("the lane's payload is smaller than its layout")
        self.identity, self.tokens, self.slots = identity, tokens, slots
        self.control, self.payload = control, payload
        view = control.view
        self.request = view[REQUEST_AT : REQUEST_AT + 8].cast("q")
        self.fault = view[FAULT_AT : FAULT_AT + 4].cast("i")
        self.route = view[ROUTE_AT:HOLDS_AT].cast("i")
        self.holds = view[HOLDS_AT:WAKE_AT].cast("i")
        self.wake = view[WAKE_AT:STAMP_AT].cast("i")
        self.stamp = view[STAMP_AT : STAMP_AT + 8 * MAX_FFN_RANKS].cast("q")

    @staticmethod
    def control_bytes(identity: Identity, tokens: int) -> int:
        return ROUTING_AT + tokens * routing_bytes(identity)

    @staticmethod
    def payload_bytes(identity: Identity, tokens: int, slots: int) -> int:
        return (1 + slots) * tokens * row_bytes(identity)

    @classmethod
    def allocate(
        cls, identity: Identity, tokens: int, slots: int, payload_device: torch.device
    ) -> "Mailbox":
        size = cls.payload_bytes(identity, tokens, slots)
        payload: Region
        if payload_device.type == "cuda":
            from afdserve.backends.cuda.driver import DeviceRegion

            payload = DeviceRegion(size, payload_device)
        else:
            payload = HostRegion(size)
        box = cls(identity, tokens, slots, HostRegion(cls.control_bytes(identity, tokens)), payload)
        for index in range(MAX_FFN_RANKS):
            box.route[index] = box.holds[index] = NO_SLOT
        return box

    def routing(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """`ids` and `weights` as `device` addresses them."""
        both = self.control.on(device)[ROUTING_AT:].view(torch.int32).view(2, self.tokens, -1)
        return both[0], both[1].view(torch.float32)

    def matrices(self, device: torch.device) -> torch.Tensor:
        """[1 + slots, tokens, hidden_size]: `hidden`, then each slot's answer."""
        region = self.payload
        data = region.on(device) if isinstance(region, HostRegion) else region.data
        used = data[: self.payload_bytes(self.identity, self.tokens, self.slots)]
        return used.view(dtype_of(self.identity)).view(1 + self.slots, self.tokens, -1)

    def rows(self, slot: int, device: torch.device) -> Rows:
        matrices = self.matrices(device)
        return Rows(matrices[0], *self.routing(device), matrices[1 + slot])

    def unanswered(self, shard: int, slot: int) -> int | None:
        """The request that `slot` is asked to answer and has not."""
        request = self.request[0]
        return request if self.stamp[slot] != request and self.route[shard] == slot else None

    def answering_slot(self, shard: int, request: int) -> int | None:
        """A slot that holds `shard`'s whole answer to `request`."""
        for slot in range(self.slots):
            if self.stamp[slot] == request and self.holds[slot] == shard:
                return slot
        return None

    def mark_answered(self, shard: int, slot: int, request: int) -> None:
        self.stamp[slot] = request
        self.mark_awake(shard, request)

    def mark_awake(self, shard: int, request: int) -> None:
        if self.request[0] == request:
            self.wake[shard] = wake_value(layer_of(request))
