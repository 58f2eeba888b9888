"""`afd bench experts`: one layer's kernels against vLLM's, or on a CPU against plain torch."""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from afdserve.bench import workload
from afdserve.bench.timing import median_seconds
from afdserve.bench.workload import Tokens
from afdserve.config import MAX_LANE_TOKENS
from afdserve.errors import AfdError, ConfigError
from afdserve.experts import FP8_BLOCK
from afdserve.experts.reference import ExpertWeights, Scales, reference_experts
from afdserve.plan.profile import Hardware, Row
from afdserve.plan.shape import Shape

LAYERS, CALLS = 4, 8
"""Calls rotate through routings and up to this many layers, so no weights stay in the cache."""
TOLERANCE = {"bf16": 1e-2, "fp16": 2e-3, "fp8": 6e-2}
"""Of the error's norm, relative to the reference's. FP8 rows keep three bits, twice over."""
Call = Callable[[], torch.Tensor]
Kernel = Callable[[int, Tokens], Call]
"""(layer, tokens) -> the call that computes them."""


class Contest:
    """Seeded layers in one dtype, with our kernel and its peer."""

    def __init__(self, shape: Shape, dtype: str, device: torch.device, hardware: Hardware) -> None:
        if dtype == "fp8" and device.type != "cuda":
            raise ConfigError("FP8 experts need a GPU. Use --dtype bf16.")
        if dtype == "fp8" and (shape.hidden | shape.expert_width) % FP8_BLOCK:
            raise ConfigError("These experts do not divide into FP8 blocks. Use --dtype bf16.")
        self.shape, self.dtype, self.device = shape, dtype, device
        # Each kernel has its own copy of a layer, and the check of FP8 one more in float32.
        values = shape.experts * shape.expert_parameters
        spare = 0.9 * hardware.memory - 4 * values * (dtype == "fp8")
        count = min(LAYERS, int(spare // (2 * values * workload.DTYPES[dtype].itemsize)))
        if count < 1:
            raise ConfigError(
                f"A layer of these experts is too large to compare on {hardware.name}. Copy the "
                "config.json, and lower its number of experts to that of one shard."
            )
        self.layers = [workload.seeded_layer(shape, dtype, seed, device) for seed in range(count)]
        self.peer_name = "vllm" if device.type == "cuda" else "torch"
        self.kernels = [self._kernel(*layer) for layer in self.layers]
        """What an FFN rank's executor would be given."""

    def _kernel(self, layer: ExpertWeights, scales: Scales | None) -> Any:
        if self.device.type != "cuda":
            from afdserve.experts.cpu import CpuExperts

            return CpuExperts(layer)
        from afdserve.experts.cuda.fused import FusedExperts

        if not FusedExperts.fits(layer):
            raise ConfigError(
                "FFN ranks use vLLM's kernel for this GPU or these widths, so there is nothing "
                "to compare. Try `afd bench serve`."
            )
        return FusedExperts(ExpertWeights(layer.up.clone(), layer.down), self.shape.experts, scales)

    @functools.cached_property
    def batch(self) -> Any:
        from afdserve.experts.cuda.batch import Batch

        shape, dtype = self.shape, workload.row_dtype(self.dtype)
        held = range(shape.experts)
        return Batch(held, shape.hidden, shape.top_k, dtype, MAX_LANE_TOKENS, self.device)

    def ours(self, layer: int, tokens: Tokens) -> Call:
        if self.device.type != "cuda":
            return functools.partial(self.kernels[layer], *tokens)
        answer = torch.full_like(tokens[0], torch.nan)
        table = self.batch.table_for([(*tokens, answer)])

        def call() -> torch.Tensor:
            self.batch.table = table
            self.kernels[layer].serve(self.batch, len(tokens[0]))
            return answer

        return call

    def peer(self, layer: int, tokens: Tokens, tile: dict[str, int] | None = None) -> Call:
        if self.device.type != "cuda":
            return functools.partial(reference_experts, self.layers[layer][0], *tokens)
        from afdserve.vllm_plugin.bench.experts import vllm_experts

        return functools.partial(vllm_experts, *self.layers[layer], *tokens, tile)

    def seconds(self, kernels: list[Kernel], batches: list[Tokens], **options: int) -> list[float]:
        """For each kernel, the time of one call."""

        def work(kernel: Kernel) -> Callable[[], object]:
            calls = [kernel(at % len(self.layers), tokens) for at, tokens in enumerate(batches)]
            return lambda: [call().shape for call in calls]

        times = median_seconds([work(kernel) for kernel in kernels], self.device, **options)
        return [seconds / len(batches) for seconds in times]

    def error(self, kernel: Kernel, tokens: Tokens) -> float:
        hidden, ids, weights = tokens
        wanted = reference_experts(workload.widened(*self.layers[0]), hidden.float(), ids, weights)
        error = float((kernel(0, tokens)() - wanted).norm() / wanted.norm())
        if not error < TOLERANCE[self.dtype]:
            raise AfdError(
                f"A kernel's answer for {len(hidden)} tokens in {self.dtype} is off by "
                f"{error:.3g} of its norm. Check the device's health, and report this."
            )
        return error

    def tuned_peer(self, batches: list[Tokens]) -> Kernel:
        from afdserve.vllm_plugin.bench.experts import candidate_tiles

        picks = len(batches[0][0]) * self.shape.top_k / self.shape.experts
        tiles = [None, *candidate_tiles(picks, fp8=self.dtype == "fp8")]
        kernels: list[Kernel] = [functools.partial(self.peer, tile=tile) for tile in tiles]
        times = self.seconds(kernels, batches, rounds=3)
        return kernels[times.index(min(times))]


def _rows(args: argparse.Namespace, contest: Contest, hardware: Hardware) -> Iterator[Row]:
    shape, dtype, peer = contest.shape, contest.dtype, contest.peer_name
    for routing in args.routing:
        for count in args.tokens:
            batches = [
                workload.seeded_tokens(shape, count, dtype, seed, contest.device, routing)
                for seed in range(CALLS)
            ]
            touched = statistics.fmean(len(ids.unique()) for _, ids, _ in batches)
            kernels: dict[str, Kernel] = {"ours": contest.ours, peer: contest.peer}
            if args.tune_vllm:
                kernels["vllm_tuned"] = contest.tuned_peer(batches)
            errors = [contest.error(kernel, batches[0]) for kernel in kernels.values()]
            times = dict(zip(kernels, contest.seconds([*kernels.values()], batches), strict=True))
            times["floor"] = workload.floor_seconds(shape, hardware, dtype, count, touched)
            yield {
                "dtype": dtype,
                "routing": routing,
                "tokens": count,
                "experts_touched": touched,
                **{f"{name}_us": 1e6 * seconds for name, seconds in times.items()},
                "speedup": times[peer] / times["ours"],
                "over_floor": times["ours"] / times["floor"],
                "error": errors[0],
                f"{peer}_error": errors[1],
            }


def run(
    args: argparse.Namespace, shape: Shape, device: torch.device, hardware: Hardware
) -> tuple[list[Row], Row]:
    if args.tune_vllm and device.type != "cuda":
        raise ConfigError("--tune-vllm needs a GPU. Drop the flag.")
    dtypes = args.dtype or (["bf16", "fp8"] if device.type == "cuda" else ["bf16"])
    rows: list[Row] = []
    for dtype in dtypes:
        rows += _rows(args, Contest(shape, dtype, device, hardware), hardware)
    speedups = [float(row["speedup"] or 0) for row in rows]
    return rows, {
        "mean_speedup": statistics.geometric_mean(speedups),
        "least_speedup": min(speedups),
    }
