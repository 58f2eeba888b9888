"""Runs a batch of requests through one layer's experts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch

from afdserve.config import MAX_LANE_TOKENS
from afdserve.exchange.lane.remote import Request
from afdserve.experts.cpu import CpuExperts

MAX_BATCH_TOKENS = MAX_LANE_TOKENS

ExpertLayer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""(hidden, ids, weights) -> the weighted sum over one shard's experts, [tokens, hidden_size].

Ids count from the shard's first expert. The id one past its last marks an expert held elsewhere.
The arguments may be the lane's own memory, and must not be written.
"""


class Executor(ABC):
    """Called by the FFN rank's loop alone. Batches finish in the order they were started."""

    @abstractmethod
    def start(self, batch: list[Request]) -> None:
        """Begin computing non-empty requests for one layer. Only called while `has_room`."""

    @abstractmethod
    def finished(self) -> list[Request]:
        """The requests whose answers became complete since the last call."""

    @abstractmethod
    def expert_load(self) -> dict[str, int]:
        """The tokens sent to each expert so far, over all layers. Any thread may ask."""

    @property
    def has_room(self) -> bool:
        return True

    @property
    def busy(self) -> bool:
        """Whether a device is at work, so that `finished` must be polled."""
        return False


def _joined(batch: list[Request], part: int, device: torch.device) -> torch.Tensor:
    rows = [request.rows[part][: request.tokens].to(device) for request in batch]
    return torch.cat(rows) if rows[1:] else rows[0]


class EagerExecutor(Executor):
    """Computes on the calling thread, with any torch device."""

    def __init__(self, layers: Sequence[ExpertLayer], experts: range, device: torch.device):
        self._layers, self._experts, self._device = layers, experts, device
        self._finished: list[Request] = []
        self._load = np.zeros(len(experts) + 1, dtype=np.int64)
        self._load_tensor = torch.from_numpy(self._load)

    def expert_load(self) -> dict[str, int]:
        return dict(zip(map(str, self._experts), self._load[:-1].tolist(), strict=True))

    def start(self, batch: list[Request]) -> None:
        # Decoding calls this for every layer with cold caches, so each torch operator counts.
        first, layer = batch[0], self._layers[batch[0].layer]
        if not (
            len(batch) == 1
            and isinstance(layer, CpuExperts)
            and layer.in_place(first.rows, first.tokens, self._experts.start, self._load_tensor)
        ):
            self._gather_and_answer(batch, layer)
        self._finished += batch

    def _gather_and_answer(self, batch: list[Request], layer: ExpertLayer) -> None:
        hidden, chosen, weights = (_joined(batch, part, self._device) for part in range(3))
        count = len(self._experts)
        # A copy, so a peer that rewrites its lane cannot change ids once they are checked.
        ids = chosen.numpy(force=True) - self._experts.start
        ids[(ids < 0) | (ids > count)] = count
        load = np.bincount(ids.ravel(), minlength=count + 1)
        if load[count] < ids.size:
            self._load += load
            answers = layer(hidden, torch.from_numpy(ids).to(self._device), weights)
        else:
            answers = torch.zeros_like(hidden)
        parts = answers.split([r.tokens for r in batch]) if batch[1:] else [answers]
        for request, answer in zip(batch, parts, strict=True):
            request.rows.answer[: request.tokens] = answer

    def finished(self) -> list[Request]:
        finished, self._finished = self._finished, []
        return finished
