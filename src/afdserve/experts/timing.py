"""What an expert costs a CPU rank, by which attention ranks choose between sending and fetching."""

import itertools
import math
import time
from collections.abc import Sequence

import torch

from afdserve.experts.bank import ExpertBank

MANY_TOKENS = 64
ROUNDS = (1,) * 7 + (MANY_TOKENS,) * 7
"""The tokens of each call of one timing."""


class ExpertTimer:
    """Keeps the best times that it has seen, since a busy moment says nothing about serving."""

    def __init__(
        self,
        banks: Sequence[ExpertBank],
        experts: int,
        hidden_size: int,
        top_k: int,
        dtype: torch.dtype,
    ) -> None:
        self._banks, self._experts, self._top_k = banks, experts, top_k
        self._hidden = torch.randn(MANY_TOKENS, hidden_size).to(dtype)
        self._turns, self._best = itertools.count(), dict.fromkeys(ROUNDS, math.inf)

    def time(self, tokens: int) -> None:
        """Each call has other experts of another layer, so that no cache holds them."""
        turn, top_k = next(self._turns), self._top_k
        ids = (torch.arange(top_k, dtype=torch.int32) + turn * top_k) % self._experts
        rows = self._hidden[:tokens], ids.repeat(tokens, 1), torch.ones(tokens, top_k)
        call = self._banks[turn % len(self._banks)].bind(*rows)
        started = time.perf_counter()
        call()
        self._best[tokens] = min(self._best[tokens], (time.perf_counter() - started) / top_k)

    def seconds(self) -> tuple[float, float]:
        """The time to read one expert, and what each of its picks adds."""
        one, many = self._best[1], self._best[MANY_TOKENS]
        return one, max(many - one, 0.0) / (MANY_TOKENS - 1)
