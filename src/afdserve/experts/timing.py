"""What an expert costs a CPU rank, by which attention ranks choose between sending and fetching."""

import itertools
import time
from collections.abc import Sequence

import torch

from afdserve.experts.bank import ExpertBank

ROUNDS = 7
MANY_TOKENS = 64


def seconds_for_an_expert(
    banks: Sequence[ExpertBank], experts: int, hidden_size: int, top_k: int, dtype: torch.dtype
) -> tuple[float, float]:
    """The time to read one expert, and what each of its picks adds.

    Each call has other experts of another layer, so that no cache holds them.
    """
    turns = itertools.count()

    def one_expert(tokens: int) -> float:
        hidden, weights = torch.randn(tokens, hidden_size).to(dtype), torch.ones(tokens, top_k)
        times = []
        for turn in itertools.islice(turns, ROUNDS):
            ids = (torch.arange(top_k, dtype=torch.int32) + turn * top_k) % experts
            call = banks[turn % len(banks)].bind(hidden, ids.repeat(tokens, 1), weights)
            started = time.perf_counter()
            call()
            times.append(time.perf_counter() - started)
        return min(times) / top_k

    one, many = one_expert(1), one_expert(MANY_TOKENS)
    return one, max(many - one, 0.0) / (MANY_TOKENS - 1)
