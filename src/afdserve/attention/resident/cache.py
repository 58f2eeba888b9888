"""The contract of a cache of experts on an attention device."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from afdserve.attention.resident.state import CacheState, PickCounts, Rates
from afdserve.errors import ConfigError
from afdserve.experts.reference import ExpertWeights


def copy_experts(
    source: ExpertWeights, experts: int | slice, target: ExpertWeights, slots: int | slice
) -> None:
    """On the current stream. From pinned memory, the host does not wait for it."""
    for tensor, cached in zip(source.tensors().values(), target.tensors().values(), strict=True):
        cached[slots].copy_(tensor[experts], non_blocking=True)


def empty_slots(like: ExpertWeights, slots: int, device: torch.device) -> ExpertWeights:
    return like.converted(lambda x: x.new_empty(slots, *x.shape[1:], device=device))


def expert_bytes(layer: ExpertWeights) -> int:
    return sum(tensor[0].nbytes for tensor in layer.tensors().values())


def _kind(layer: ExpertWeights) -> object:
    tensors = {name: (x.shape, x.dtype) for name, x in layer.tensors().items()}
    return tensors, layer.format.layouts, layer.activation, layer.weight_on_input


def runs_of(layers: Sequence[ExpertWeights]) -> list[slice]:
    """Neighbours whose experts fit the same slots."""
    lengths = [len(list(run)) for _, run in itertools.groupby(layers, _kind)]
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]


class ResidentCache(ABC):
    """Slots that any layer's experts may take, and the entries of the owner table that name them.

    For each layer the caller runs, on one stream: `plan`; dispatch, which looks the picks up in
    `owners[layer]`; `compute`; and combine. Every `plan` needs its `compute` before the next
    `plan`, since the table names a fetched expert before its weights are there.
    """

    def __init__(
        self, layers: Sequence[ExpertWeights], owners: torch.Tensor, slots: int, rates: Rates
    ) -> None:
        """`layers` is the host copy, which must stay unchanged while the cache lives.

        `owners` is int32 [layers, experts] on the attention device, with a shard in each entry, or
        NOBODY outside this rank's slice. The cache rewrites it in place from here on. It takes no
        more `slots` than there are experts, and starts full.
        """
        tensors = [tensor for layer in layers for tensor in layer.tensors().values()]
        if len(runs_of(layers)) > 1 or not all(tensor.is_contiguous() for tensor in tensors):
            raise ConfigError(
                "the layers are not contiguous and of one shape, dtype and activation"
            )
        shape = len(layers), len(layers[0].up)
        if (owners.shape, owners.dtype) != (shape, torch.int32) or not owners.is_contiguous():
            raise ValueError(f"The owner table must be a contiguous int32 tensor of {shape}.")
        self.state = CacheState(owners, slots, rates)
        self._layers = layers
        self._staged_layer: int | None = None

    @abstractmethod
    def plan(self, layer: int, ids: torch.Tensor, real_tokens: torch.Tensor) -> None:
        """Decide who computes each pick, rewrite `owners`, and count the picks.

        `ids` is contiguous int32 [tokens, top_k]. Ids that name no expert are ignored, and so
        are the rows from `real_tokens` (int32, one element) on.
        """

    @abstractmethod
    def compute(
        self, layer: int, hidden: torch.Tensor, picks: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Fetch what `plan` chose, and return each token's weighted sum over its resident picks.

        `hidden` is [tokens, hidden_size]. `picks` (int32 entries of `owners[layer]`, or -1) and
        `weights` (float32) are [tokens, top_k]. All are contiguous. The result is a new tensor
        like `hidden`, with zeros for a token that has no resident pick. `owners[layer]` is left
        as it was, but a prefill changes other layers' entries.
        """

    @abstractmethod
    def end_step(self) -> None:
        """Call between forward passes, outside any graph. It does not block the host.

        It puts copies that are under way ahead of whatever the stream runs next.
        """

    @abstractmethod
    def pick_counts(self) -> PickCounts:
        """As of the last `plan` that the device has run. Any thread may ask, and none waits."""

    def _fill(self, cached: ExpertWeights) -> None:
        first = self.state.own.start
        for layer, part in zip(self._layers, self.state.first_slots, strict=True):
            copy_experts(
                layer, slice(first, first + len(part)), cached, slice(part.start, part.stop)
            )

    def _begin_staging(self, layer: int, picks: int) -> bool:
        """Whether to stage experts of the next layer now. Of two micro-batches, the first does."""
        if self._staged_layer == layer + 1:
            return False
        self._staged_layer = layer + 1 if self.state.stages_after(layer, picks) else None
        return self._staged_layer is not None
