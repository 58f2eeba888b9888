"""Torch versions of the kernels behind n-gram and MTP speculative decoding."""

from typing import Any

import torch

NO_TOKEN = -1


def _counts(running_totals: torch.Tensor) -> torch.Tensor:
    return running_totals.diff(prepend=running_totals.new_zeros(1))


def per_token(
    values: torch.Tensor,
    running_totals: torch.Tensor,
    tokens: int,
    replace_from: int = 0,
    replace_to: int = 0,
) -> torch.Tensor:
    """Each request's value, once for each of its draft tokens."""
    replaced = torch.where(values == replace_from, replace_to, values)
    return replaced.repeat_interleave(_counts(running_totals))


def verify(
    drafts: torch.Tensor,
    counts: list[int],
    longest: int,
    running_totals: torch.Tensor,
    draft_probabilities: torch.Tensor | None,
    logits: torch.Tensor,
    bonus: torch.Tensor,
    sampling: Any,
    **unused: Any,
) -> torch.Tensor:
    """Samples from the model at every place, and keeps the samples up to the first that differs
    from the draft. The result has the model's distribution, however the draft was made."""
    out = torch.full((len(counts), longest + 1), NO_TOKEN, dtype=torch.int32)
    for index, (rows, draft) in enumerate(
        zip(logits.split(counts), drafts.split(counts), strict=True)
    ):
        if sampling.all_greedy or sampling.temperature[index] == 0:
            chosen = rows.argmax(-1)
        else:
            # `multinomial` would raise for one request's NaN, and so end the engine.
            noise = torch.empty_like(rows).exponential_(generator=sampling.generators.get(index))
            chosen = (rows.softmax(-1) / noise).argmax(-1)
        kept = int((chosen == draft).cumprod(0).sum()) + 1
        out[index, :kept] = torch.cat([chosen, bonus[index]])[:kept]
    return out


def last_tokens(
    sampled: torch.Tensor,
    discarded: torch.Tensor,
    fallback: torch.Tensor,
    tokens: torch.Tensor,
    kept: torch.Tensor,
    vocabulary: int,
) -> None:
    """How many tokens each request kept, and the last of them, from which the draft goes on."""
    count = len(sampled)
    kept.copy_(((sampled != NO_TOKEN) & (sampled < vocabulary)).sum(1) * ~discarded[:count])
    last = sampled[torch.arange(count), kept - 1]
    tokens.copy_(torch.where(kept > 0, last, fallback[:count]))


def last_rows(
    running_totals: torch.Tensor,
    kept: torch.Tensor,
    starts: torch.Tensor,
    rows: torch.Tensor,
    rejected: torch.Tensor,
) -> None:
    """How many drafts each request lost, and the row of the batch that made its last token."""
    drafts = _counts(running_totals)
    rejected.copy_(torch.where(drafts > 0, drafts + 1 - kept, 0))
    rows.copy_(starts[1 : len(rows) + 1] - 1 - rejected)


def advance(
    positions: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    next_positions: torch.Tensor,
    slots: torch.Tensor,
    block_size: int,
    limit: int,
    no_slot: int,
) -> None:
    """Moves each request's draft on by a token. One that passes `limit` starts over, unstored."""
    count, fits = len(positions), positions + 1 < limit
    next_positions.copy_((positions + 1) * fits)
    blocks = block_table[torch.arange(count), next_positions // block_size]
    slots[:count] = torch.where(fits, blocks * block_size + next_positions % block_size, no_slot)
    lengths[:count] = (lengths[:count] * fits + 1).clamp(max=limit)
