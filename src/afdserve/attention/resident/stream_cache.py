"""Resident experts on a GPU: decided, fetched and computed by kernels on the current stream."""

from collections.abc import Sequence

import torch

from afdserve.attention.resident.cache import ResidentCache, empty_slots
from afdserve.attention.resident.fetch import fetch
from afdserve.attention.resident.policy_kernels import KernelPolicy
from afdserve.attention.resident.staging import StagingStream
from afdserve.attention.resident.state import FIRST_SLOT, PickCounts, Rates
from afdserve.experts.cuda.card import Card
from afdserve.experts.cuda.slot_experts import SlotExperts
from afdserve.experts.reference import ExpertWeights


class StreamCache(ResidentCache):
    """`plan` and `compute` can be captured in a graph, once they have run for that many tokens.

    Only a prefill outside a graph stages experts, and only then does `compute` block the host:
    until the stream has reached it. In a graph, a prefill fetches each layer's experts in turn.
    """

    def __init__(
        self,
        layers: Sequence[ExpertWeights],
        owners: torch.Tensor,
        slots: int,
        rates: Rates,
        mapped: Sequence[ExpertWeights],
    ) -> None:
        """`mapped` is `layers` at the device's addresses. It may be empty if nothing is ever
        fetched, because all experts fit or `rates.fetch_s` is infinite. `layers` then need not be
        pinned. They are packed, or else bfloat16 or float16 as the rows will be.
        """
        super().__init__(layers, owners, slots, rates)
        state, device = self.state, owners.device
        if state.adapts and len(mapped) != len(layers):
            raise ValueError("Every layer must be mapped for the device, to be fetched.")
        self._mapped = mapped
        self._cached = empty_slots(layers[0], state.slots, device)
        self._fill(self._cached)
        self._experts = SlotExperts(self._cached, FIRST_SLOT, Card.of(device))
        self._reported = torch.zeros_like(state.totals, device="cpu").pin_memory()
        self._policy = KernelPolicy(state, self._reported)
        self._staging = StagingStream(self._cached, state.experts)
        torch.cuda.synchronize(device)

    def plan(self, layer: int, ids: torch.Tensor, real_tokens: torch.Tensor) -> None:
        self._policy.plan(layer, ids, real_tokens)

    def compute(
        self, layer: int, hidden: torch.Tensor, picks: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        state, staging = self.state, self._staging
        staging.join()
        captured = torch.cuda.is_current_stream_capturing()
        stages = not captured and self._begin_staging(layer, picks.numel())
        if stages:
            self._policy.stage(layer + 1, staging.copies)
            staging.mark_listed()
        if state.adapts:
            fetch(self._mapped[layer], self._cached, state.fetches)
        if stages:
            staging.mark_link_free()
        partial = self._experts(hidden, picks, weights, state.owners[layer])
        if stages:
            staging.start(self._layers[layer + 1], state.arrived[layer + 1])
        return partial

    def end_step(self) -> None:
        self._staging.join()
        self._staged_layer = None

    def pick_counts(self) -> PickCounts:
        return PickCounts(*self._reported.tolist())
