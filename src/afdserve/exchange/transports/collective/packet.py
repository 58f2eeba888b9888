"""A request as one message: its rows, then their picks, then their weights."""

from typing import NamedTuple

import torch

from afdserve.exchange.control.messages import Identity
from afdserve.exchange.lane.layout import dtype_of, routing_bytes, row_bytes


class Packet(NamedTuple):
    """One message, `data`, and its parts."""

    data: torch.Tensor
    hidden: torch.Tensor
    picks: torch.Tensor
    weights: torch.Tensor


class Buffers:
    """Room for a packet and for its answer, on the device that the group sends from."""

    def __init__(self, identity: Identity, capacity: int, device: torch.device) -> None:
        self._identity, self._token_bytes = identity, row_bytes(identity) + routing_bytes(identity)
        with device:
            self._data = torch.empty(capacity * self._token_bytes, dtype=torch.uint8)
            self.answer = torch.empty(capacity, identity.hidden_size, dtype=dtype_of(identity))

    def packet(self, tokens: int) -> Packet:
        identity, data = self._identity, self._data[: tokens * self._token_bytes]
        cut = tokens * row_bytes(identity)
        picks, weights = data[cut:].view(torch.int32).view(2, tokens, identity.top_k)
        hidden = data[:cut].view(dtype_of(identity)).view(tokens, identity.hidden_size)
        return Packet(data, hidden, picks, weights.view(torch.float32))
