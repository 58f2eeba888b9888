"""Resident experts in plain torch, for an attention rank on the CPU."""

from collections.abc import Sequence

import torch

from afdserve.attention.resident.cache import ResidentCache, copy_experts, empty_slots
from afdserve.attention.resident.policy import Policy
from afdserve.attention.resident.state import FIRST_SLOT, PickCounts, Rates, copies_in
from afdserve.experts.cpu import CpuExperts
from afdserve.experts.reference import ExpertWeights


class HostCache(ResidentCache):
    """Every call has done its work when it returns."""

    def __init__(
        self, layers: Sequence[ExpertWeights], owners: torch.Tensor, slots: int, rates: Rates
    ) -> None:
        super().__init__(layers, owners, slots, rates)
        self._policy = Policy(self.state)
        self._cached = cached = empty_slots(layers[0], self.state.slots, owners.device)
        # CpuExperts must read the slots themselves. It would copy biases that are not float32,
        # and float32 matrices that equal their bfloat16 form, which no NaN does.
        cached.up_bias, cached.down_bias = (
            bias if bias is None else bias.float() for bias in (cached.up_bias, cached.down_bias)
        )
        if cached.up.is_floating_point():
            cached.up[0] = cached.down[0] = torch.nan
        self._experts = CpuExperts(cached)
        self._fill(cached)

    def plan(self, layer: int, ids: torch.Tensor, real_tokens: torch.Tensor) -> None:
        self._policy.plan(layer, ids, real_tokens)

    def compute(
        self, layer: int, hidden: torch.Tensor, picks: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        self._copy(layer, self.state.fetches)
        if self._begin_staging(layer, picks.numel()):
            copies = torch.empty_like(self.state.fetches)
            self._policy.stage(layer + 1, copies)
            self._copy(layer + 1, copies)
            self.state.arrived[layer + 1] = copies[0]
        return self._experts(hidden, (picks - FIRST_SLOT).clamp(min=-1), weights)

    def end_step(self) -> None:
        self._staged_layer = None

    def pick_counts(self) -> PickCounts:
        return PickCounts(*self.state.totals.tolist())

    def _copy(self, layer: int, copies: torch.Tensor) -> None:
        for expert, slot in copies_in(copies):
            copy_experts(self._layers[layer], expert, self._cached, slot)
