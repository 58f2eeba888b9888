"""`afd bench experts`: one layer's kernels against vLLM's, or on a CPU against plain torch."""

import argparse
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator

import torch

from afdserve.bench import workload
from afdserve.bench.defaults import defaults_for
from afdserve.bench.timing import median_seconds
from afdserve.bench.workload import Tokens
from afdserve.errors import AfdError, ConfigError
from afdserve.experts import FP8_BLOCK
from afdserve.experts.bank import ExpertBank, own_bank
from afdserve.experts.reference import ExpertWeights, reference_experts
from afdserve.plan.profile import Hardware, Row
from afdserve.plan.shape import Shape

LAYERS, CALLS = 4, 8
"""Calls rotate through routings and up to this many layers, so no weights stay in the cache."""
TOLERANCE = {"bf16": 1e-2, "fp16": 2e-3, "fp8": 6e-2}
"""Of the error's norm, relative to the reference's. FP8 rows keep three bits, twice over."""
Call = Callable[[], torch.Tensor]
Kernel = Callable[[int, Tokens], Call]
"""(layer, tokens) -> the call that computes them."""


class KernelComparison:
    """Seeded layers in one dtype, with our kernel and its peer."""

    def __init__(
        self,
        shape: Shape,
        dtype: str,
        device: torch.device,
        hardware: Hardware,
        total: int | None = None,
    ) -> None:
        """`total` is the number of experts in all shards, if `shape` has only one shard's."""
        defaults = defaults_for(hardware.backend)
        if dtype == "fp8" and dtype not in defaults.dtypes:
            raise ConfigError("FP8 experts need a GPU. Use --dtype bf16.")
        if dtype == "fp8" and (shape.hidden | shape.expert_width) % FP8_BLOCK:
            raise ConfigError("These experts do not divide into FP8 blocks. Use --dtype bf16.")
        self.shape, self.dtype, self.device = shape, dtype, device
        self._total = total or shape.experts
        # Each kernel has its own copy of a layer.
        size = 2 * shape.experts * shape.expert_parameters * workload.DTYPES[dtype].itemsize
        count = min(LAYERS, int(0.9 * hardware.memory // size))
        if count < 1:
            raise ConfigError(
                f"A layer of these experts is too large to compare on {hardware.name}. Measure "
                "a part of it with --shards."
            )
        self.layers = [workload.seeded_layer(shape, dtype, seed, device) for seed in range(count)]
        self.peer_name = defaults.peer
        self.banks = [self._bank(layer) for layer in self.layers]
        """What an FFN rank's executor would be given."""

    def _bank(self, layer: ExpertWeights) -> ExpertBank:
        bank = own_bank(dataclasses.replace(layer, up=layer.up.clone()), self._total)
        if bank is None:
            raise ConfigError(
                "FFN ranks use vLLM's kernel for this GPU or these widths, so there is nothing "
                "to compare. Try `afd bench serve`."
            )
        return bank

    def ours(self, layer: int, tokens: Tokens) -> Call:
        hidden, ids, weights = tokens
        return self.banks[layer].bind(hidden, ids.clamp(max=self.shape.experts), weights)

    def peer(self, layer: int, tokens: Tokens, tile: dict[str, int] | None = None) -> Call:
        if self.peer_name == "torch":
            return functools.partial(reference_experts, self.layers[layer], *tokens)
        from afdserve.vllm_plugin.bench.experts import vllm_experts

        places = None
        if self._total > self.shape.experts:
            places = torch.arange(self._total, dtype=torch.int32, device=self.device)
            places[self.shape.experts :] = -1
        return functools.partial(vllm_experts, self.layers[layer], *tokens, places, tile)

    def seconds(self, kernels: list[Kernel], batches: list[Tokens], **options: int) -> list[float]:
        """For each kernel, the time of one call."""

        def work(kernel: Kernel) -> Callable[[], object]:
            calls = [kernel(at % len(self.layers), tokens) for at, tokens in enumerate(batches)]
            return lambda: [call().shape for call in calls]

        times = median_seconds([work(kernel) for kernel in kernels], self.device, **options)
        return [seconds / len(batches) for seconds in times]

    def error(self, kernel: Kernel, tokens: Tokens) -> float:
        hidden, ids, weights = tokens
        wanted = reference_experts(self.layers[0], hidden.float(), ids, weights)
        error = float((kernel(0, tokens)() - wanted).norm() / wanted.norm().clamp(min=1e-30))
        if not error < TOLERANCE[self.dtype]:
            raise AfdError(
                f"A kernel's answer for {len(hidden)} tokens in {self.dtype} is off by "
                f"{error:.3g} of its norm. Check the device's health, and report this."
            )
        return error

    def tuned_peer(self, batches: list[Tokens]) -> Kernel:
        from afdserve.vllm_plugin.bench.experts import candidate_tiles

        picks = len(batches[0][0]) * self.shape.top_k / self._total
        tiles = [None, *candidate_tiles(picks, fp8=self.dtype == "fp8")]
        kernels: list[Kernel] = [functools.partial(self.peer, tile=tile) for tile in tiles]
        times = self.seconds(kernels, batches, rounds=3)
        return kernels[times.index(min(times))]


def first_shard(
    shards: int, shape: Shape, dtype: str, device: torch.device, hardware: Hardware
) -> KernelComparison:
    if shards > shape.experts:
        raise ConfigError(f"The model has {shape.experts} experts. Lower --shards.")
    shard = dataclasses.replace(shape, experts=shape.experts // shards)
    return KernelComparison(shard, dtype, device, hardware, total=shape.experts)


def _rows(
    args: argparse.Namespace, shape: Shape, comparison: KernelComparison, hardware: Hardware
) -> Iterator[Row]:
    held, dtype, peer = comparison.shape.experts, comparison.dtype, comparison.peer_name
    for routing in args.routing:
        for count in args.tokens:
            batches = [
                workload.seeded_tokens(shape, count, dtype, seed, comparison.device, routing)
                for seed in range(CALLS)
            ]
            picks = [ids[ids < held] for _, ids, _ in batches]
            touched = statistics.fmean(len(own.unique()) for own in picks)
            work = statistics.fmean(map(len, picks)) / shape.top_k
            kernels: dict[str, Kernel] = {"ours": comparison.ours, peer: comparison.peer}
            if args.tune_vllm:
                kernels["vllm_tuned"] = comparison.tuned_peer(batches)
            errors = [comparison.error(kernel, batches[0]) for kernel in kernels.values()]
            times = dict(
                zip(kernels, comparison.seconds([*kernels.values()], batches), strict=True)
            )
            times["floor"] = workload.floor_seconds(shape, hardware, dtype, work, touched)
            yield {
                "dtype": dtype,
                "routing": routing,
                "tokens": count,
                **({"shards": args.shards} if args.shards > 1 else {}),
                "experts_touched": touched,
                **{f"{name}_us": 1e6 * seconds for name, seconds in times.items()},
                "speedup": times[peer] / times["ours"],
                "over_floor": times["ours"] / times["floor"] if touched else None,
                "error": errors[0],
                f"{peer}_error": errors[1],
            }


def run(
    args: argparse.Namespace, shape: Shape, device: torch.device, hardware: Hardware
) -> tuple[list[Row], Row]:
    defaults = defaults_for(hardware.backend)
    if args.tune_vllm and defaults.peer != "vllm":
        raise ConfigError("--tune-vllm needs a GPU. Drop the flag.")
    rows: list[Row] = []
    for dtype in args.dtype or defaults.dtypes:
        rows += _rows(
            args, shape, first_shard(args.shards, shape, dtype, device, hardware), hardware
        )
    speedups = [float(row["speedup"] or 0) for row in rows]
    return rows, {
        "mean_speedup": statistics.geometric_mean(speedups),
        "least_speedup": min(speedups),
    }
