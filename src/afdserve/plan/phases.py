"""Prefill and decode on separate servers: with experts each, or on one pool."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from afdserve.plan.layouts import Part, Plan
from afdserve.plan.load import DECODE, PREFILL, Load, Run
from afdserve.plan.server import Step, queued
from afdserve.plan.split import Split

POOL_CHUNK = 4096
PIECE_ROWS = 128
"""While another tenant decodes, the pool computes a chunk in pieces of so many rows an expert."""


def apart(load: Load, gpus: int, prefills: Iterable[Run], decodes: Iterable[Run]) -> Iterator[Plan]:
    """Each pair of plain servers, with as many of each as keep up with the other's."""
    for first, then in itertools.product(prefills, decodes):
        fed, sizes = first.rate * load.output / load.prompt, (first.server.gpus, then.server.gpus)
        balanced = gpus / (sizes[0] + sizes[1] * fed / then.rate)
        for count in {max(math.floor(balanced), 1), math.ceil(balanced)}:
            if (others := (gpus - count * sizes[0]) // sizes[1]) > 0:
                name = f"{others} x {then.server.name}; {count * sizes[0]} GPUs prefill"
                parts = Part(then, others, DECODE), Part(first, count, PREFILL)
                yield Plan(name, parts, min(count * fed, others * then.rate))


def _beside(load: Load, whole: Split, prefill_engines: int) -> Plan | None:
    """The decoding engines' requests merge, and each chunk of a prompt is a batch of its own."""
    decoder = replace(whole, engines=whole.engines - prefill_engines)
    prefiller = replace(whole, engines=prefill_engines, is_async=True)
    if (prefill := load.prefill(prefiller, POOL_CHUNK)) is None:
        return None
    shape, layers = whole.costs.shape, whole.costs.shape.expert_layers
    halves = whole.halves
    pieces = halves * math.ceil(POOL_CHUNK / halves * shape.top_k / shape.experts / PIECE_ROWS)
    a_piece = layers * prefiller.layer(halves * POOL_CHUNK / pieces).busy

    def step(batch: int) -> Step:
        chunks = decoder.engines * batch * load.prompt / load.output / POOL_CHUNK
        alone = decoder.step(load.decoding(decoder, batch), batch)
        own, others = halves * layers * decoder.layer(batch).busy, chunks * pieces * a_piece
        seconds = max(queued(alone.seconds, others, a_piece), own + others)
        chunk_s = prefill.step.seconds + own * own / seconds / 2
        if chunks / seconds > prefill_engines / chunk_s:
            return Step(math.inf, PREFILL)
        return Step(seconds, alone.bottleneck if 2 * alone.seconds > seconds else "experts")

    if (decode := load.fill(decoder, step)) is None:
        return None
    parts = Part(decode, 1, DECODE), Part(prefill, 1, PREFILL)
    return Plan(f"{whole.name}; {prefiller.gpus}A prefill", parts, decode.rate)


def on_one_pool(load: Load, whole: Split) -> Iterator[Plan]:
    """Divides the engines of `whole` where the prefills only just keep up."""
    plan_for = functools.cache(lambda engines: _beside(load, whole, engines))

    def keeps_up(engines: int) -> bool:
        plan = plan_for(engines)
        return plan is not None and plan.parts[0].run.limit != PREFILL

    counts = range(1, whole.engines)
    if load.decode(replace(whole, engines=1)):
        at = bisect.bisect(counts, False, key=keeps_up)
        yield from filter(None, map(plan_for, counts[max(at - 1, 0) : at + 1]))
