"""Times work on a device, and measures the ceilings that it is compared with."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch

from afdserve.backends import backend_of
from afdserve.backends.base import Work
from afdserve.bench.defaults import defaults_for

ROUNDS = 9


def median_seconds(
    rivals: Sequence[Work], device: torch.device, rounds: int = ROUNDS
) -> list[float]:
    """Each rival's time, as a graph on a GPU. They take turns, so drift affects them alike."""
    backend = backend_of(device)
    replays = [backend.replayable(work) for work in rivals]
    spans: list[list[tuple[Any, Any]]] = [[] for _ in replays]
    for _ in range(rounds):
        for replay, own in zip(replays, spans, strict=True):
            start = backend.mark_time()
            replay()
            own.append((start, backend.mark_time()))
    return [statistics.median(backend.seconds_between(*span) for span in own) for own in spans]


def measure(device_name: str) -> dict[str, Any]:
    """The fields of `Hardware`."""
    device = torch.device(device_name)
    backend = backend_of(device)
    (name, memory), sizes = backend.describe(), defaults_for(backend.name)
    side, dtype = sizes.product
    data = torch.rand(sizes.read_floats, device=device)
    square = torch.randn(side, side, device=device, dtype=getattr(torch, dtype))
    (read_s,) = median_seconds([data.sum], device)
    (product_s,) = median_seconds([lambda: square @ square], device)
    rates = {"read_rate": data.nbytes / read_s, "flops": 2 * side**3 / product_s}
    return {"name": name, "backend": backend.name, "memory": memory, **rates}
