"""Torch versions of the compiled operators with which vLLM 0.35 keeps its books on the CPU.

Its runner stores each request in a row of long-lived tables. In all of these, `rows` gives that
row for each request of the step, and `starts` where each one's tokens begin in the batch. The
runner does not speculate, so a request samples at most one token a step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

OPERATORS: dict[str, Callable[..., Any]] = {}


def _stands_for(name: str) -> Callable[[Any], Any]:
    return lambda function: OPERATORS.setdefault(name, function)


def _places(rows: Tensor, starts: Tensor, computed: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of the batch, its request's row and its position in that request."""
    request = torch.repeat_interleave(starts[: len(rows) + 1].diff()).long()
    row = rows[request].long()
    return row, computed[row] + torch.arange(len(request)) - starts[request]


@_stands_for("gather_block_table_cpu")
def block_table(table: Tensor, out: Tensor, rows: Tensor, counts: Tensor, padded: int) -> None:
    width = int(counts[rows].max()) if len(rows) else 0
    out[: len(rows), :width] = table[rows, :width] * (torch.arange(width) < counts[rows, None])


@_stands_for("compute_slot_mapping_cpu")
def slots(
    table: Tensor,
    out: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    no_slot: int,
) -> None:
    out.fill_(no_slot)
    if enabled:
        row = rows.repeat_interleave(starts[: len(rows) + 1].diff())
        position = positions[: len(row)]
        block = table[row, position // block_size].long()
        out[: len(row)] = block * block_size + position % block_size


@_stands_for("prepare_prefill_inputs_cpu")
def known_tokens(
    out: Tensor,
    for_drafts: Tensor,
    rows: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """`last_tokens` then overwrites those of the requests that are decoding."""
    row, position = _places(rows, starts, computed)
    out[: len(row)] = tokens[row, position]


@_stands_for("get_prompt_logprobs_token_ids_cpu")
def following_tokens(
    count: int, starts: Tensor, rows: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    row, position = _places(rows, starts, computed)
    return tokens[row, (position + 1).clamp(max=tokens.shape[1] - 1)].long()


@_stands_for("prepare_pos_seq_lens_cpu")
def positions_and_lengths(
    rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    position = _places(rows, starts, computed)[1]
    positions[: len(position)] = position
    lengths.zero_()
    lengths[: len(rows)] = computed[rows] + starts[: len(rows) + 1].diff()


@_stands_for("prepare_mrope_positions_cpu")
def rotary_positions(
    out: Tensor,
    of_prompts: Tensor,
    shifts: Tensor,
    rows: Tensor,
    starts: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """`out` is [axes, tokens]; `of_prompts` has a line for each axis of each row."""
    row, position = _places(rows, starts, computed)
    stored = of_prompts.unflatten(0, (-1, len(out)))[row, :, position].T
    prefilling = computed[row] < prefill_lengths[row]
    out[:, : len(row)] = torch.where(prefilling, stored, position + shifts[row])


@_stands_for("combine_sampled_and_draft_tokens_cpu")
def last_tokens(
    out: Tensor,
    rows: Tensor,
    sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    *drafts: Any,
) -> Tensor:
    """Feeds decoding requests their last sample, and returns where each request's tokens end."""
    last = starts[1 : len(rows) + 1].long() - 1
    decoding = lengths[: len(rows)] > prefill_lengths[rows]
    out[last[decoding]] = sampled[rows[decoding], 0].to(out.dtype)
    return last


@_stands_for("post_update_cpu")
def record_samples(
    rows: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    live = rows >= 0
    advance = (0 if starts is None else starts[: len(rows) + 1].diff()) - rejected
    computed[rows[live]] += advance[live].to(computed.dtype)
    done = live & (sampled_counts > 0)
    row, token = rows[done].long(), sampled[done, 0].long()
    last_sampled[row, 0] = token
    fits = lengths[row] < tokens.shape[1]
    tokens[row[fits], lengths[row[fits]]] = token[fits].to(tokens.dtype)
    lengths[row] += 1
    if token_counts is not None:
        token_counts[row, token] += 1


@_stands_for("gumbel_sample_cpu")
def sample(
    logits: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *unused: bool,
) -> Tensor:
    """A sample depends only on the request's seed and position, not on the rest of the batch."""
    chosen = logits.argmax(-1)
    for index in temperatures[rows].nonzero().flatten().tolist():
        row, scores = rows[index], logits[index].double()
        seed = hash((int(seeds[row]), int(positions[index])))
        noise = torch.empty_like(scores).exponential_(generator=torch.Generator().manual_seed(seed))
        if apply_temperature:
            scores = scores / temperatures[row]
        chosen[index] = (scores - noise.log()).argmax()
    return chosen


@_stands_for("apply_logit_bias_cpu")
def bias_logits(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed: Tensor,
    bias_counts: Tensor,
    biased: Tensor,
    biases: Tensor,
    least_lengths: Tensor,
    stop_counts: Tensor,
    may_stop_early: Tensor,
    stops: Tensor,
    any_may_stop_early: bool,
) -> None:
    """`allowed_token_ids`, `logit_bias` and `min_tokens`, of which a grammar overrules the last."""
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=False):
        if count := int(allowed_counts[row]):
            banned = torch.ones_like(scores, dtype=torch.bool)
            banned[allowed[row, :count]] = False
            scores.masked_fill_(banned, -torch.inf)
        count = int(bias_counts[row])
        scores[biased[row, :count]] += biases[row, :count]
        if position + 1 < least_lengths[row]:
            going_on = scores.index_fill(0, stops[row, : stop_counts[row]].long(), -torch.inf)
            if not may_stop_early[row] or going_on.isfinite().any():
                scores.copy_(going_on)
