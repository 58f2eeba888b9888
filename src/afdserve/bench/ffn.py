"""`afd bench ffn`: a real FFN rank with the whole device, against its kernel's time alone."""

import argparse
import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import torch

from afdserve.backends import backend_of
from afdserve.bench import workload
from afdserve.bench.child import run_child
from afdserve.bench.experts import CALLS, Kernel, first_shard
from afdserve.config import EXTRA, parse_config
from afdserve.errors import ConfigError
from afdserve.exchange.control.messages import Identity
from afdserve.exchange.transports import LOCAL
from afdserve.ffn.executor import MAX_BATCH_TOKENS, Executor
from afdserve.ffn.rank import FfnRank, default_piece
from afdserve.ffn.warm_up import ready_executor
from afdserve.plan.profile import Hardware, Row
from afdserve.plan.shape import Shape
from afdserve.ports import free_ports


def _serve(
    executor: Executor, identity: Identity, device: torch.device, piece: int, **senders: Any
) -> tuple[dict[str, float], float]:
    """What the senders measured, and the mean number of them in a batch."""
    limits = {"lane_tokens": MAX_BATCH_TOKENS, "piece_tokens": piece}
    settings = {"port": free_ports(1), "connector": LOCAL.name, EXTRA: limits}
    rank = FfnRank(parse_config(settings), 0)
    rank.identify(identity)
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(rank.serve, executor, device)
        try:
            measured = run_child(
                "afdserve.bench.senders", settings=settings,
                identity=msgspec.to_builtins(identity), device=str(device), **senders,
            )  # fmt: skip
        finally:
            rank.stop()
            serving.result()
    counted = rank.report()[0]
    return measured, counted["requests"] / counted["batches"]


def run(
    args: argparse.Namespace, shape: Shape, device: torch.device, hardware: Hardware
) -> tuple[list[Row], Row]:
    if args.senders * max(args.tokens) > MAX_BATCH_TOKENS:
        raise ConfigError(f"A batch holds {MAX_BATCH_TOKENS} tokens. Lower --senders or --tokens.")
    comparison = first_shard(args.shards, shape, args.dtype, device, hardware)
    held = comparison.shape.experts
    piece = args.piece_tokens or default_piece(backend_of(device), shape.experts, shape.top_k)
    identity = msgspec.convert(
        {
            "checkpoint": "seeded",
            "dtype": str(workload.row_dtype(args.dtype)).removeprefix("torch."),
            "quantization": None,
            "hidden_size": shape.hidden,
            "experts": held,  # The senders' other picks then have no owner.
            "top_k": shape.top_k,
            "layers": [str(layer) for layer in range(shape.expert_layers)],
        },
        Identity,
    )
    banks = list(itertools.islice(itertools.cycle(comparison.banks), shape.expert_layers))
    executor, rows = ready_executor(banks, range(held), identity, device), []
    for tokens in args.tokens:
        sent = [
            workload.seeded_tokens(shape, tokens, args.dtype, rank, device)
            for rank in range(args.senders)
        ]
        hidden, ids, weights = (torch.cat(parts) for parts in zip(*sent, strict=True))
        kernels: list[Kernel] = [comparison.ours, comparison.peer]
        ours, peer = comparison.seconds(kernels, [(hidden, ids, weights)] * CALLS)
        own = ids[ids < held]
        floor = workload.floor_seconds(
            shape, hardware, args.dtype, len(own) // shape.top_k, len(own.unique())
        )
        for lanes in args.lanes:
            measured, merged = _serve(
                executor, identity, device, piece, shape=dataclasses.asdict(shape),
                dtype=args.dtype, flood_tokens=args.flood, host_lanes=args.host_lanes,
                senders=args.senders, lanes=lanes, tokens=tokens, steps=args.steps,
                step_s=ours * lanes * shape.expert_layers, attention_s=args.attention_us / 1e6,
            )  # fmt: skip
            row: Row = {
                "dtype": args.dtype,
                "senders": args.senders,
                "lanes": lanes,
                "tokens": tokens,
                "senders_a_batch": merged,
                "served_us": 1e6 * measured["served_s"],
                "kernel_us": 1e6 * ours,
                f"{comparison.peer_name}_us": 1e6 * peer,
                "floor_us": 1e6 * floor,
                "over_kernel": measured["served_s"] / ours,
                "step_ms": 1e3 * measured["elapsed_s"] / args.steps,
            }
            if args.shards > 1:
                row["shards"] = args.shards
            if args.host_lanes:
                row["lanes_in"] = "host"
            if args.flood:
                del row["senders_a_batch"]  # The flood's batches count in it.
                row |= {
                    "piece_tokens": piece,
                    "alone_p95_ms": 1e3 * measured["alone_p95_s"],
                    "flooded_p95_ms": 1e3 * measured["flooded_p95_s"],
                    "over_alone": measured["flooded_p95_s"] / measured["alone_p95_s"],
                    "flood_rate_kept": measured["flood_kept"],
                }
            rows.append(row)
    return rows, {}
