"""A request as one message: its rows, then their picks, then their weights."""

from typing import NamedTuple

import torch

from afdserve.exchange.control.messages import Identity
from afdserve.exchange.lane.layout import dtype_of, routing_bytes, sent_row


class Packet(NamedTuple):
    """One message, `data`, and its parts."""

    data: torch.Tensor
    hidden: torch.Tensor
    picks: torch.Tensor
    weights: torch.Tensor


class Buffers:
    """Room for packets of so many tokens in all, and for their answers, on the group's device."""

    def __init__(
        self, identity: Identity, capacity: int, device: torch.device, *, fp8_rows: bool
    ) -> None:
        self._top_k, (self._dtype, self._row_bytes) = identity.top_k, sent_row(identity, fp8_rows)
        token_bytes = self._row_bytes + routing_bytes(identity)
        with device:
            self._data = torch.empty(capacity, token_bytes, dtype=torch.uint8)
            self.answer = torch.empty(capacity, identity.hidden_size, dtype=dtype_of(identity))

    def packet(self, tokens: int, first: int = 0) -> Packet:
        """It lies after packets that hold `first` tokens."""
        data, cut = self._data[first : first + tokens].view(-1), tokens * self._row_bytes
        picks, weights = data[cut:].view(torch.int32).view(2, tokens, self._top_k)
        hidden = data[:cut].view(self._dtype).view(tokens, self._row_bytes // self._dtype.itemsize)
        return Packet(data, hidden, picks, weights.view(torch.float32))
