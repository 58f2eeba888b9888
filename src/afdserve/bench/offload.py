"""`afd bench offload`: a model larger than the GPU, against vLLM's --cpu-offload-gb."""

import argparse
import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from afdserve.backends import backend_of
from afdserve.backends.cpu import host
from afdserve.backends.devices import find_accelerators
from afdserve.backends.hardware import hardware as device_hardware
from afdserve.bench import timing
from afdserve.bench.child import run_child
from afdserve.bench.engines import engine_flags, unless_it_fails
from afdserve.bench.server import MARGIN, Client, Prompt, server
from afdserve.config import CPU, GIB, parse_config, parse_room
from afdserve.monitor.status import read_status
from afdserve.plan.profile import Hardware, Row
from afdserve.plan.shape import Shape

PLAIN_RESERVE = 1.5 * GIB
"""What vLLM holds of the card beside weights and cache."""
PROMPT_TOKENS = 16
WORDS = 2048
"""Prompts count upwards through so many token ids, so a model can be made to replay a trace."""
COPIED_BYTES = 1 << 28
HEARD_S = 0.6
"""After this long the FFN rank has the attention rank's counters."""
PLAIN_ENVIRONMENT = {
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # In 0.26 the other one does not offload.
    # vLLM then pins the weights itself, at their size. torch rounds up to a power of two.
    "VLLM_WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY": "1",
}


class Case(NamedTuple):
    measure: str
    size: int

    def seconds(self, client: Client, steps: int, start: int) -> float:
        if self.measure == "first token":
            return client.complete([_prompt(start, self.size)], 1)
        starts = range(start, start + WORDS, max(WORDS // self.size, 1))
        return client.step_seconds(
            [_prompt(at, PROMPT_TOKENS) for at in starts[: self.size]], steps
        )


class Result(NamedTuple):
    seconds: list[float]
    missed: list[float]
    """For each case, the share of picks that were not resident."""
    card_bytes: float
    host_bytes: float


def _prompt(start: int, tokens: int) -> Prompt:
    return [(start + at) % WORDS for at in range(tokens)]


def measure(device_name: str) -> dict[str, float]:
    """Bytes a second that the cores read, and that the device copies from them."""
    rates = {"cores": timing.measure(CPU)["read_rate"], "link": 0.0}
    if (backend := backend_of(torch.device(device_name))) is not host():
        source = torch.ones(COPIED_BYTES, dtype=torch.uint8).pin_memory()
        target = source.to(backend.device)
        work = [lambda: target.copy_(source, non_blocking=True)]
        rates["link"] = COPIED_BYTES / timing.median_seconds(work, backend.device)[0]
    return rates


def floor_seconds(shape: Shape, tokens: int, missed: float, rate: float) -> float:
    """To read once each expert that `tokens` pick and the device lacks, if they pick uniformly."""
    touched = 1 - (1 - shape.top_k / shape.experts) ** tokens
    return shape.expert_bytes * touched * missed / rate


def offloaded_bytes(shape: Shape, room: float) -> float:
    """The fewest whole layers of experts that leave at most `room` on the card."""
    layer = shape.expert_bytes / shape.expert_layers
    return max(math.ceil((shape.expert_bytes - max(room, 0)) / layer), 0) * layer


def _picks(client: Client) -> tuple[int, int]:
    """Those that missed, and all."""
    time.sleep(HEARD_S)
    (entry,) = read_status(parse_config({"port": client.port + 1})).of("attention")
    missed = entry["fetched_picks"] + entry["sent_picks"]
    return missed, missed + entry["resident_picks"]


def _race(
    args: argparse.Namespace, cases: list[Case], flags: list[object], free: Callable[[], int],
    *, split: bool,
) -> Result:  # fmt: skip
    seconds, missed, before = [], [], free()
    with server(args.source, flags, split=split) as client:
        for case in cases:
            case.seconds(client, 1, 1)
            first = _picks(client) if split else None
            seconds.append(case.seconds(client, args.steps, 2 * MARGIN + PROMPT_TOKENS + 2))
            if first:
                some, of = (now - then for now, then in zip(_picks(client), first, strict=True))
                missed.append(some / of)
        tree = psutil.Process().children(recursive=True)
        return Result(seconds, missed, before - free(), sum(x.memory_full_info().pss for x in tree))


@contextlib.contextmanager
def _plain_environment() -> Iterator[None]:
    added = PLAIN_ENVIRONMENT.keys() - os.environ.keys()
    os.environ.update({name: PLAIN_ENVIRONMENT[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def run(
    args: argparse.Namespace, shape: Shape, device: torch.device, hardware: Hardware
) -> tuple[list[Row], Row]:
    cases = [Case("first token", size) for size in args.prompts]
    cases += [Case("step", size) for size in args.batches]
    rates, found = run_child(__name__, device_name=str(device)), find_accelerators()

    def free() -> int:
        return (device_hardware(0, found).free_bytes or 0) if found.count else 0

    args.points = [(batch, PROMPT_TOKENS) for batch in args.batches]
    held = max(max(args.prompts), max(args.batches) * (PROMPT_TOKENS + args.steps + 4 * MARGIN))
    cache = math.ceil(2 * shape.request_bytes(held + args.steps + 256))
    cap = min(args.cap, 0.9 * hardware.memory)
    has_weights = any(Path(args.source).glob("*.safetensors"))
    args.flags = [
        "--no-enable-prefix-caching", "--kv-cache-memory-bytes", str(cache),
        "--gpu-memory-utilization", f"{cap / hardware.memory:.4f}",
        *(["--load-format", "auto"] if has_weights else []), *args.flags,
    ]  # fmt: skip
    flags: list[object] = [*engine_flags(args, device, max(args.prompts))]
    layout = ["--ffn-devices", CPU, "--resident-experts", args.resident_experts]
    ours, plain = _race(args, cases, flags + layout, free, split=True), None
    summary: Row = {f"{name}_gb_s": rate / 1e9 for name, rate in rates.items()}
    if found.count and not args.no_plain:
        room = parse_room(args.resident_experts)
        spare = cap - PLAIN_RESERVE - shape.other_bytes - cache
        kept = spare if room.is_auto else room.bytes or room.share * shape.expert_bytes
        summary["plain_offloads_gib"] = gib = offloaded_bytes(shape, kept) / GIB
        # Experts alone, which is faster than vLLM's default of whole layers.
        flags += ["--cpu-offload-gb", gib, "--cpu-offload-params", "w13_weight", "w2_weight"]
        with _plain_environment():
            plain = unless_it_fails(lambda: _race(args, cases, flags, free, split=False))

    rows = []
    for at, case in enumerate(cases):
        floor = floor_seconds(shape, case.size, ours.missed[at], sum(rates.values()))
        row: Row = {"measure": case.measure, "size": case.size, "floor_ms": 1e3 * floor}
        row |= {"split_ms": 1e3 * ours.seconds[at], "resident_share": 1 - ours.missed[at]}
        if plain:
            row["plain_ms"] = 1e3 * plain.seconds[at]
            row["speed_up"] = plain.seconds[at] / ours.seconds[at]
        rows.append(row)
    for name, result in (("split", ours), ("plain", plain)):
        if result:
            summary[f"{name}_card_gib"] = result.card_bytes / GIB
            summary[f"{name}_host_gib"] = result.host_bytes / GIB
    return rows, summary
