"""Simulated attention ranks: one host thread that dispatches on real lanes, and uses no GPU."""

import itertools
import random
import statistics
import time
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from afdserve.attention.exchange import Exchange
from afdserve.backends import backend_of
from afdserve.bench.workload import seeded_tokens
from afdserve.config import parse_config
from afdserve.errors import AfdError
from afdserve.exchange.control.messages import Identity
from afdserve.exchange.lane.base import SharedLane, look_up
from afdserve.exchange.lane.layout import LaneMemory, next_request
from afdserve.plan.shape import Shape

BETWEEN_STEPS_S = 1e-3
"""A sender pauses for a random time up to this, as an engine samples and schedules."""
SILENCE_S = 120.0


@dataclass(slots=True)
class _Sender:
    exchange: Exchange
    memory: LaneMemory
    lane: int
    steps_left: int
    due: float
    """When the next request goes, or 0 while one is with the experts."""
    layer: int = 0
    dispatched_at: float = 0.0


def _drive(
    senders: list[_Sender], tokens: int, layers: int, attention_s: float
) -> list[tuple[int, int, float, float]]:
    """Each request's lane and layer, when it was dispatched, and when its answer was seen."""
    draw, clock = random.Random(1), time.perf_counter
    answers, progress_at = [], clock()
    while senders:
        for sender in senders:
            request = sender.memory.request[0]
            if not sender.due and sender.memory.stamp[0] == request:
                progress_at = clock()
                answers.append((sender.lane, sender.layer, sender.dispatched_at, progress_at))
                sender.layer, sender.due = (sender.layer + 1) % layers, progress_at + attention_s
                if not sender.layer:
                    sender.steps_left -= 1
                    sender.due += draw.uniform(0, BETWEEN_STEPS_S)
                    senders = [other for other in senders if other.steps_left]
            elif sender.due and (now := clock()) >= sender.due:
                sender.memory.request[0] = next_request(request, sender.layer, tokens)
                sender.dispatched_at, sender.due = now, 0.0
                if sender.exchange.rings or not sender.layer:
                    sender.exchange.ring()
        if clock() - progress_at > SILENCE_S:
            raise AfdError(f"The FFN rank gave no answer for {SILENCE_S:g} s. See its log above.")
    return answers


def served_seconds(answers: list[tuple[int, int, float, float]]) -> float:
    """The median time from when a batch was complete and the rank free, until it was answered."""
    served, free_at = [], 0.0
    for _, batch in itertools.groupby(answers, key=lambda answer: answer[:2]):
        *_, dispatched, answered = (max(column) for column in zip(*batch, strict=True))
        served.append(answered - max(dispatched, free_at))
        free_at = answered
    return statistics.median(served)


def measure(
    settings: dict[str, Any],
    identity: dict[str, Any],
    shape: dict[str, Any],
    dtype: str,
    device: str,
    senders: int,
    lanes: int,
    tokens: int,
    steps: int,
    step_s: float,
    attention_s: float,
) -> dict[str, float]:
    """The senders' first steps begin at random offsets within `step_s`."""
    config, model, where = parse_config(settings), Shape(**shape), torch.device(device)
    known = msgspec.convert(identity, Identity)
    layers, draw, simulated = len(known.layers), random.Random(0), []
    for rank in range(senders):
        exchange = Exchange(config, known, rank, where, lane_count=lanes, max_tokens=tokens)
        exchange.connect()
        offset = draw.uniform(0, step_s)
        for number, lane in enumerate(exchange.lanes):
            assert isinstance(lane, SharedLane)
            hidden, ids, weights = seeded_tokens(model, tokens, dtype, rank, where)
            values = hidden, look_up(lane.context.owners[0], ids), weights
            for part, value in zip(lane.memory.rows(0, exchange.backend), values, strict=False):
                part.copy_(value)
            simulated.append(_Sender(exchange, lane.memory, number, steps, offset))
    backend_of(where).synchronize()
    started = time.perf_counter()
    for sender in simulated:
        sender.due += started
    answers = _drive(simulated, tokens, layers, attention_s)
    return {"served_s": served_seconds(answers), "elapsed_s": time.perf_counter() - started}
