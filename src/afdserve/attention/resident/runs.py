"""A cache for each run of like layers, since a checkpoint may leave some layers unquantised."""

from collections.abc import Callable, Sequence

import torch

from afdserve.attention.resident.cache import ResidentCache, expert_bytes, runs_of
from afdserve.attention.resident.state import PickCounts, Rates
from afdserve.experts.reference import ExpertWeights


class RunCaches:
    """Is used as a `ResidentCache`. Each run keeps the same share of its experts, rounded down."""

    def __init__(
        self,
        layers: Sequence[ExpertWeights],
        slots: int,
        open_cache: Callable[[slice, int], ResidentCache],
    ) -> None:
        """`open_cache` is given a run and its slots."""
        self._caches: list[ResidentCache] = []
        self._places: dict[int, tuple[ResidentCache, int]] = {}
        self.slots = self.bytes = 0
        self.first_layers: list[int] = []
        """Of the runs that have a cache, and so kernels of their own."""
        for run in runs_of(layers):
            if own := slots * len(layers[run]) // len(layers):
                self._caches.append(cache := open_cache(run, own))
                self._places |= {run.start + at: (cache, at) for at in range(len(layers[run]))}
                self.first_layers.append(run.start)
                self.slots += own
                self.bytes += own * expert_bytes(layers[run.start])

    def plan(self, layer: int, ids: torch.Tensor, real_tokens: torch.Tensor) -> None:
        if layer in self._places:
            cache, place = self._places[layer]
            cache.plan(place, ids, real_tokens)

    def compute(
        self, layer: int, hidden: torch.Tensor, picks: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        if layer not in self._places:
            return torch.zeros_like(hidden)
        cache, place = self._places[layer]
        return cache.compute(place, hidden, picks, weights)

    def end_step(self) -> None:
        for cache in self._caches:
            cache.end_step()

    def set_rates(self, rates: Rates) -> None:
        for cache in self._caches:
            cache.state.set_rates(rates)

    def pick_counts(self) -> PickCounts:
        counts = [cache.pick_counts() for cache in self._caches]
        return PickCounts(*map(sum, zip((0, 0, 0), *counts, strict=True)))
