"""`afd bench serve`: decode steps of a whole deployment against plain vLLM, through the API."""

import argparse
import random
import statistics

import torch

from afdserve.bench.engines import engine_flags, step_floor_seconds, unless_it_fails
from afdserve.bench.server import server
from afdserve.plan.profile import Hardware, Row
from afdserve.plan.shape import Shape

RUNS = 3
PROMPTS = 9


def _seconds(
    args: argparse.Namespace, shape: Shape, flags: list[str], *, split: bool
) -> list[float]:
    """A step at each point, and then the prompt's first token."""
    draw, words, times = random.Random(0), range(shape.embedding_parameters // shape.hidden), []
    with server(args.source, flags, split=split) as client:
        for batch, context in args.points:
            prompts = [draw.choices(words, k=context) for _ in range(batch)]
            runs = [client.step_seconds(prompts, args.steps) for _ in range(RUNS)]
            times.append(statistics.median(runs))
        if args.prompt:
            runs = [
                client.complete([draw.choices(words, k=args.prompt)], 1) for _ in range(PROMPTS)
            ]
            times.append(statistics.median(runs))
    return times


def run(
    args: argparse.Namespace, shape: Shape, device: torch.device, hardware: Hardware
) -> tuple[list[Row], Row]:
    flags = engine_flags(args, device, args.prompt or 0)
    split = _seconds(args, shape, flags + (args.afd_flags or []), split=True)
    plain = unless_it_fails(lambda: _seconds(args, shape, flags, split=False))
    rows = []
    for at, (batch, context) in enumerate(args.points):
        floor = step_floor_seconds(shape, hardware, batch, context, experts=True)
        row: Row = {"batch": batch, "context": context, "floor_ms": 1e3 * floor}
        row |= {"split_ms": 1e3 * split[at], "split_tokens_s": batch / split[at]}
        if plain:
            row |= {"plain_ms": 1e3 * plain[at], "plain_tokens_s": batch / plain[at]}
            row["added_us_a_layer"] = 1e6 * (split[at] - plain[at]) / shape.expert_layers
        rows.append(row)
    timed = {"split": split, "plain": plain} if args.prompt else {}
    return rows, {f"{name}_first_token_ms": 1e3 * x[-1] for name, x in timed.items() if x}
