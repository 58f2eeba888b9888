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
    """Room for packets of so many tokens in all, and for their answers, on the group's device."""

    def __init__(self, identity: Identity, capacity: int, device: torch.device) -> None:
        self._identity, self._token_bytes = identity, row_bytes(identity) + routing_bytes(identity)
        with device:
            self._data = torch.empty(capacity, self._token_bytes, dtype=torch.uint8)
            self.answer = torch.empty(capacity, identity.hidden_size, dtype=dtype_of(identity))

    def packet(self, tokens: int, first: int = 0) -> Packet:
        """It lies after packets that hold `first` tokens."""
        identity, data = self._identity, self._data[first : first + tokens].view(-1)
        cut = tokens * row_bytes(identity)
        picks, weights = data[cut:].view(torch.int32).view(2, tokens, identity.top_k)
        hidden = data[:cut].view(dtype_of(identity)).view(tokens, identity.hidden_size)
        return Packet(data, hidden, picks, weights.view(torch.float32))
