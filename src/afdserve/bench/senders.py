"""Simulated attention ranks: one host thread that dispatches on real lanes, and uses no GPU."""

import ctypes
import math
import random
import statistics
import time
from collections.abc import Iterator
from ctypes import c_double, c_int64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from afdserve.attention.exchange import Exchange
from afdserve.backends import backend_of
from afdserve.backends.base import Backend
from afdserve.backends.compiler import BuildError, load
from afdserve.backends.cpu import host
from afdserve.bench.workload import seeded_tokens
from afdserve.config import parse_config
from afdserve.errors import AfdError, ConfigError
from afdserve.exchange.control.messages import Identity
from afdserve.exchange.lane.base import SharedLane, look_up
from afdserve.exchange.lane.layout import SEQUENCE_SHIFT, TOKEN_BITS, LaneMemory
from afdserve.ffn.scheduler import DECODING_FOR_S
from afdserve.placement import Placement
from afdserve.plan.shape import Shape

BETWEEN_STEPS_S = 1e-3
"""A sender pauses for a random time up to this, as an engine samples and schedules."""
SILENCE_S = 120.0
LOG_ROWS = 1 << 20
Answer = tuple[int, int, float, float]
"""A request's lane and layer, when it was dispatched, and when its answer was seen."""


@dataclass(eq=False, slots=True)
class _Sender:
    exchange: Exchange
    memory: LaneMemory
    lane: int
    tokens: int
    answers: list[Answer] = field(default_factory=list)


class _HostExchange(Exchange):
    def _open_lanes(self, placement: Placement, home: Backend, *, fp8_rows: bool = False) -> None:
        super()._open_lanes(placement, host(), fp8_rows=fp8_rows)


class _State(ctypes.Structure):
    """`Sender` in senders.c."""

    _fields_ = (
        *((name, c_int64) for name in ("request", "stamp", "tokens", "rings", "layer")),
        *((name, c_double) for name in ("steps_left", "due", "dispatched_at")),
    )


def _drive(steps: dict[_Sender, float], layers: int, attention_s: float, step_s: float) -> None:
    """Each sender's `steps`. One with no end to them stops in the step in which the others have."""
    flags = ["-O2", f"-DTOKEN_BITS={TOKEN_BITS}", f"-DSEQUENCE_SHIFT={SEQUENCE_SHIFT}"]
    try:
        drive = load(Path(__file__).with_suffix(".c"), flags).drive
    except BuildError as error:
        raise ConfigError(f"The senders were not built ({error}). Install gcc.") from None
    draw, senders, now = random.Random(1), list(steps), time.monotonic()
    starts = {sender.exchange: now + draw.uniform(0, step_s) for sender in senders}
    states = (_State * len(senders))()
    for at, x in enumerate(senders):
        words = (np.asarray(each).ctypes.data for each in (x.memory.request, x.memory.stamp))
        states[at] = _State(*words, x.tokens, x.exchange.rings, 0, steps[x], starts[x.exchange])
        x.answers = []
    ring = ctypes.CFUNCTYPE(None, c_int64)(lambda at: senders[at].exchange.ring())
    times = list(map(c_double, (attention_s, BETWEEN_STEPS_S, SILENCE_S)))
    logs = []
    while any(state.steps_left for state in states):
        log = np.empty((LOG_ROWS, 4))
        count, room = c_int64(len(states)), c_int64(len(log))
        noted = drive(states, count, log.ctypes, room, ring, c_int64(layers), *times)
        if noted < len(log) and any(state.steps_left for state in states):
            raise AfdError(f"The FFN rank gave no answer for {SILENCE_S:g} s. See its log above.")
        logs.append(log[:noted])
    for at, layer, dispatched_at, seen_at in np.concatenate(logs).tolist():
        sender = senders[int(at)]
        sender.answers.append((sender.lane, int(layer), dispatched_at, seen_at))


def _batches(answers: list[Answer]) -> list[list[Answer]]:
    batches: list[list[Answer]] = []
    latest: dict[tuple[int, int], list[Answer]] = {}
    for answer in answers:
        batch = latest.get(answer[:2])
        if batch is None or answer[2] > batch[0][3]:
            batches.append(batch := [])
            latest[answer[:2]] = batch
        batch.append(answer)
    return batches


def served_times(answers: list[Answer]) -> list[float]:
    """For each request, the time from when its batch was complete and the rank free, until that
    was answered. `answers` are in the order seen. Batches that were seen interleaved, because the
    senders' thread was late, share their time."""
    spells: list[list[list[Answer]]] = []
    for batch in _batches(answers):
        if not spells or batch[0][3] > max(other[-1][3] for other in spells[-1]):
            spells.append([])
        spells[-1].append(batch)
    served, free_at = [], 0.0
    for spell in spells:
        complete = min(max(answer[2] for answer in batch) for batch in spell)
        answered = max(batch[-1][3] for batch in spell)
        served += [(answered - max(complete, free_at)) / len(spell)] * sum(map(len, spell))
        free_at = answered
    return served


def served_seconds(answers: list[Answer]) -> float:
    return statistics.median(served_times(answers))


def _p95_step(senders: list[_Sender], layers: int) -> float:
    steps = [
        last[3] - first[2]
        for x in senders
        for first, last in zip(x.answers[::layers], x.answers[layers - 1 :: layers], strict=True)
    ]
    return float(np.percentile(steps, 95))


def _rate(flood: _Sender, start: float, stop: float) -> float:
    """Requests a second between two moments. One that crosses either counts in part."""
    done = [flood.answers[0][2], *(answer[3] for answer in flood.answers)]
    before, after = np.interp([start, stop], done, range(len(done)))
    return float(after - before) / (stop - start)


def _span(senders: list[_Sender]) -> tuple[float, float]:
    return min(x.answers[0][2] for x in senders), max(x.answers[-1][3] for x in senders)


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
    flood_tokens: int | None,
    host_lanes: bool,
) -> dict[str, float]:
    """The senders' first steps begin at random offsets within `step_s`. Each is a server of its
    own, and so is the flood, which afterwards runs alone and then beside them."""
    config, model, where = parse_config(settings), Shape(**shape), torch.device(device)
    known = msgspec.convert(identity, Identity)
    layers, kind = len(known.layers), _HostExchange if host_lanes else Exchange

    def connect(rank: int, lanes: int, tokens: int) -> Iterator[_Sender]:
        own = msgspec.structs.replace(config, tenant=f"sender {rank}")
        exchange = kind(own, known, rank, where, lane_count=lanes, max_tokens=tokens)
        exchange.connect()
        for number, lane in enumerate(exchange.lanes):
            assert isinstance(lane, SharedLane)
            hidden, ids, weights = seeded_tokens(model, tokens, dtype, rank, where)
            rows = lane.memory.rows(0, exchange.backend)
            if lane.memory.fp8_rows:
                from afdserve.exchange.lane.fp8_rows import quantise_rows  # It needs Triton.

                quantise_rows(hidden, rows.hidden, exchange.backend)
            else:
                rows.hidden.copy_(hidden)
            rows.picks.copy_(look_up(lane.context.owners[0], ids))
            rows.weights.copy_(weights)
            backend_of(where).synchronize()
            yield _Sender(exchange, lane.memory, number, tokens)

    simulated = [sender for rank in range(senders) for sender in connect(rank, lanes, tokens)]
    all_steps: dict[_Sender, float] = dict.fromkeys(simulated, steps)
    _drive(all_steps, layers, attention_s, step_s)
    started, ended = _span(simulated)
    answers = sorted((answer for x in simulated for answer in x.answers), key=lambda x: x[3])
    measured = {"served_s": served_seconds(answers), "elapsed_s": ended - started}
    if flood_tokens:
        measured["alone_p95_s"] = _p95_step(simulated, layers)
        (flood,) = connect(senders, 1, flood_tokens)
        time.sleep(DECODING_FOR_S)
        for count in (1, steps):  # The first touches the lane's memory.
            _drive({flood: count}, layers, attention_s, 0)
        alone = _rate(flood, *_span([flood]))
        _drive({**all_steps, flood: math.inf}, layers, attention_s, step_s)
        measured["flooded_p95_s"] = _p95_step(simulated, layers)
        measured["flood_kept"] = _rate(flood, *_span(simulated)) / alone
    return measured
