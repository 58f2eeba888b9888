"""`afd bench attention`: a real attention rank with the whole device, against plain vLLM."""

import argparse
from typing import Any

import torch

from afdserve.bench.child import run_child
from afdserve.bench.engines import engine_flags, step_floor_seconds, unless_it_fails
from afdserve.bench.responder import SimulatedExchange
from afdserve.config import DEFAULT_HOST
from afdserve.plan.profile import Hardware, Row
from afdserve.plan.shape import Shape
from afdserve.ports import free_ports
from afdserve.vllm_plugin.command_lines import additional_config, plugin_environment
from afdserve.vllm_plugin.compat import same_runner_environment

IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def measure(split: bool, **arguments: Any) -> dict[str, Any]:
    """Runs in the engine's own process."""
    from afdserve.vllm_plugin.bench import engine

    return engine.measure(exchange=SimulatedExchange if split else None, **arguments)


def run(
    args: argparse.Namespace, shape: Shape, device: torch.device, hardware: Hardware
) -> tuple[list[Row], Row]:
    environment = plugin_environment() | IN_PROCESS | same_runner_environment()
    environment.setdefault("VLLM_HOST_IP", DEFAULT_HOST)

    def engine(*flags: str, split: bool = False) -> dict[str, Any]:
        measured: dict[str, Any] = run_child(
            __name__,
            environment,
            flags=["--model", args.source, *engine_flags(args, device), *flags],
            points=args.points, steps=args.steps, split=split,
        )  # fmt: skip
        return measured

    settings = {
        "port": free_ports(args.shards),
        "num_ffn_ranks": args.shards,
        "enable_dbo": not args.no_dbo,
    }
    never = ["--dbo-prefill-token-threshold", str(2**31)]
    split = engine(*additional_config({}, settings), *never, split=True)
    plain = None if args.no_plain else unless_it_fails(engine)
    timings = split["timings"] | (plain["timings"] if plain else {})

    rows = []
    for at, (batch, context) in enumerate(args.points):
        own = {name: times[at] for name, times in timings.items() if times[at]}
        row: Row = {"batch": batch, "context": context}
        row |= {f"{name}_ms": 1e3 * timing["step"] for name, timing in own.items()}
        row["floor_ms"] = 1e3 * step_floor_seconds(shape, hardware, batch, context, experts=False)
        if "exchange" in own:
            added = own["exchange"]["forward"] - own["skipped"]["forward"]
            row["forward_ms"] = 1e3 * own["exchange"]["forward"]
            row["added_us_a_layer"] = 1e6 * added / shape.expert_layers
        if "dbo" in own:
            row["delay_costs"] = own["dbo_delayed"]["step"] / own["dbo"]["step"]
        rows.append(row)
    summary: Row = {"kv_tokens": split["kv_tokens"]}
    if plain:
        summary["plain_kv_tokens"] = plain["kv_tokens"]
        summary["kv_ratio"] = split["kv_tokens"] / plain["kv_tokens"]
    return rows, summary
