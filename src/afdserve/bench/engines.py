"""What the benchmarks that start vLLM engines share."""

import argparse
import json
from collections.abc import Callable
from typing import TypeVar

import torch

from afdserve.backends import backend_of
from afdserve.errors import AfdError
from afdserve.logs import log
from afdserve.plan.costs import Costs, Gpu
from afdserve.plan.profile import Hardware
from afdserve.plan.shape import Shape
from afdserve.vllm_plugin.command_lines import SEEDED_FORMAT

SPARE_TOKENS = 256
T = TypeVar("T")


def engine_flags(args: argparse.Namespace, device: torch.device, prompt: int = 0) -> list[str]:
    """Seeded weights, and decode graphs without torch.compile. The user's flags override these."""
    batches = sorted({batch for batch, _ in args.points})
    longest = max(prompt, *(context for _, context in args.points)) + args.steps + SPARE_TOKENS
    flags = [
        "--load-format", SEEDED_FORMAT, "--skip-tokenizer-init", "--language-model-only",
        "--max-model-len", str(longest), "--max-num-seqs", str(batches[-1]),
        "--max-num-batched-tokens", str(max(8192, 2 * batches[-1])),
    ]  # fmt: skip
    if backend_of(device).graphs:
        graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": batches}
        flags += ["--compilation-config", json.dumps({"mode": 0, **graphs})]
    else:
        flags += ["--enforce-eager", "--kv-cache-memory-bytes", "512M"]
    return flags + args.flags


def unless_it_fails(plain: Callable[[], T]) -> T | None:
    """Plain vLLM may not hold a model that the split can. What was measured is still reported."""
    try:
        return plain()
    except AfdError as error:
        log.warning("Plain vLLM failed, so its columns are left out: %s", error)
        return None


def step_floor_seconds(
    shape: Shape, hardware: Hardware, batch: int, context: int, *, experts: bool
) -> float:
    """The time to read a decode step's weights and cache once."""
    costs = Costs(shape, Gpu(hardware.memory, hardware.read_rate, hardware.flops, 0), context, 1, 0)
    read = costs.dense_bytes(1) - 2 * shape.embedding_parameters + batch * costs.request_bytes(1)
    if experts:
        read += costs.expert_bytes(costs.touched(batch, shape.experts))
    return read / hardware.read_rate
