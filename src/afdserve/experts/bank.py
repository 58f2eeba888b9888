"""An expert bank: a shard of one layer, in one format on one device, with its kernel."""

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

import torch

from afdserve.experts.reference import ExpertWeights

if TYPE_CHECKING:
    from afdserve.experts.cuda.batch import Batch

ExpertLayer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""(hidden, places, weights) -> the weighted sum over one shard's experts, [tokens, hidden_size].

A place is an expert's index in the shard. The place one past its last marks a pick that someone
else owns. The arguments may be the lane's own memory, and must not be written.
"""


class ExpertBank(ABC):
    """An `ExpertLayer`, with faster ways in for the executors. Only `__call__` is required."""

    takes_fp8_rows = False
    """Whether `serve` accepts rows that were quantised at dispatch, and answers them the same."""
    keeps_to_its_batch = False
    """Whether `serve` has no scratch memory but the batch's, so that two can run side by side."""

    @classmethod
    def of(cls, layer: ExpertWeights, total: int) -> Self | None:
        """A bank of `layer`, which it may take over and rearrange; None if it has no kernel for it.

        `total` is the number of experts in all shards.
        """
        return None

    @abstractmethod
    def __call__(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor: ...

    def bind(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> Callable[[], torch.Tensor]:
        """The same call with its preparation done, so that a graph can capture it."""
        return functools.partial(self, hidden, ids, weights)

    def in_place(
        self, rows: Sequence[torch.Tensor], tokens: int, first: int, load: torch.Tensor
    ) -> bool:
        """Answer the first `tokens` of a lane's `rows` where they lie, or return False.

        `rows` are the hidden states, picks, weights and answer. The pick `first` names this bank's
        first expert, and `load` (int64, one for each expert) gains each expert's tokens.
        """
        return False

    def serve(self, batch: "Batch", tokens: int) -> None:
        """On a GPU, answer the requests in `batch.table`, which hold at most `tokens` tokens."""
        batch.through(self, tokens)


class FunctionBank(ExpertBank):
    """Weights and a kernel that are someone else's, such as vLLM's."""

    def __init__(self, layer: ExpertLayer) -> None:
        self._layer = layer

    def __call__(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        return self._layer(hidden, ids, weights)


def as_bank(layer: ExpertLayer) -> ExpertBank:
    return layer if isinstance(layer, ExpertBank) else FunctionBank(layer)


def own_bank(layer: ExpertWeights, total: int) -> ExpertBank | None:
    """The first of our banks for the weights' device that has a kernel for them."""
    kinds = importlib.import_module(f"{__package__}.{layer.up.device.type}").BANKS
    return next(filter(None, (kind.of(layer, total) for kind in kinds)), None)
