"""Times work on a device, and measures the ceilings that it is compared with."""

import platform
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch

ROUNDS = 9
GPU_VALUES, CPU_VALUES = 1 << 30, 1 << 28
"""Floats to read, many times what any cache holds."""
Work = Callable[[], object]


class Stopwatch:
    """Starts when made. On a GPU it reads the device's clock, and only `seconds` waits."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._start = self._stop = self._now()

    def _now(self) -> "float | torch.cuda.Event":
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def stop(self) -> "Stopwatch":
        self._stop = self._now()
        return self

    def seconds(self) -> float:
        start, stop = self._start, self._stop
        if isinstance(start, float) and isinstance(stop, float):
            return stop - start
        assert isinstance(start, torch.cuda.Event) and isinstance(stop, torch.cuda.Event)
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3


def _replayable(work: Work, device: torch.device) -> Work:
    work()
    if device.type != "cuda":
        return work
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        work()
        graph.capture_end()
    graph.replay()
    return graph.replay


def median_seconds(
    rivals: Sequence[Work], device: torch.device, rounds: int = ROUNDS
) -> list[float]:
    """Each rival's time, as a graph on a GPU. They take turns, so drift affects them alike."""
    replays = [_replayable(work, device) for work in rivals]
    watches: list[list[Stopwatch]] = [[] for _ in replays]
    for _ in range(rounds):
        for replay, own in zip(replays, watches, strict=True):
            watch = Stopwatch(device)
            replay()
            own.append(watch.stop())
    return [statistics.median(watch.seconds() for watch in own) for own in watches]


def measure(device_name: str) -> dict[str, Any]:
    """The fields of `Hardware`."""
    device = torch.device(device_name)
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name, memory = properties.name, properties.total_memory
        values, side, dtype = GPU_VALUES, 8192, torch.bfloat16
    else:
        name = f"{torch.get_num_threads()} {platform.machine()} CPU threads"
        memory, values, side, dtype = psutil.virtual_memory().total, CPU_VALUES, 1024, torch.float32
    data = torch.rand(values, device=device)
    square = torch.randn(side, side, device=device, dtype=dtype)
    (read_s,) = median_seconds([data.sum], device)
    (product_s,) = median_seconds([lambda: square @ square], device)
    rates = {"read_rate": data.nbytes / read_s, "flops": 2 * side**3 / product_s}
    backend = "gpu" if device.type == "cuda" else "cpu"
    return {"name": name, "backend": backend, "memory": memory, **rates}
