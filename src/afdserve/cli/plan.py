"""The `afd plan` command: its flags, verdict and table."""

import argparse
import dataclasses
import json
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from afdserve.errors import ConfigError
from afdserve.plan.costs import GPUS, Costs
from afdserve.plan.fit import fit, gpu_of, measurements
from afdserve.plan.layouts import Layout, Search
from afdserve.plan.plot import sweep_svg
from afdserve.plan.profile import read_profile
from afdserve.plan.shape import model_source, read_config, shape_of

HELP = "project whether AFD pays, and at which ratio"
EPILOG = None
PLAN_VERSION = 1
MAX_GPUS = 1024
ROWS = 6
CLEAR_WIN = 1.15
"""A smaller lead is within what the projection can be wrong by."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run, passes_flags=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a config.json, its folder, or a Hugging Face name")
    add("--gpus", type=int, required=True, metavar="N")
    add("--gpu", type=str.lower, choices=GPUS, default="h100")
    add("--context", type=int, default=8192, help="mean tokens in a request (default 8192)")
    add("--tpot-ms", type=float, default=50.0, help="limit on the time per token (default 50)")
    add("--gpus-per-host", type=int, default=8, help="joined by NVLink (default 8)")
    add("--network-gbps", type=float, default=400.0, help="for each GPU (default 400)")
    add(
        "--profile", type=Path, action="append", default=[], metavar="FILE",
        help="from `afd bench KIND --json`: plan for that GPU, fitted to it; may be repeated",
    )  # fmt: skip
    add("--plot", type=Path, metavar="FILE", help="draw the sweep of ratios as SVG")
    add("--json", action="store_true", help="print every layout as JSON")


def verdict(split: list[Layout], plain: list[Layout]) -> tuple[str, Layout | None]:
    """A sentence, and the layout to use."""
    if not split and not plain:
        return "Nothing fits. Add GPUs, shorten --context, or raise --tpot-ms.", None
    if not split:
        return "Use plain vLLM: no split layout fits.", plain[0]
    if not plain:
        return "Use AFD: no plain vLLM layout fits.", split[0]
    ratio = split[0].tokens_per_gpu_s / plain[0].tokens_per_gpu_s
    gain = f"{split[0].name} gives {ratio:.2f} times its tokens per GPU"
    if ratio >= CLEAR_WIN:
        return f"AFD beats plain vLLM: {gain}.", split[0]
    return (
        f"{'Plain vLLM wins' if ratio <= 1 else 'Too close to call; use plain vLLM'}: {gain}.",
        plain[0],
    )


def _launch_line(model: str, config: dict[str, Any], layout: Layout) -> str:
    command, source = "afd" if layout.ffn else "vllm", shlex.quote(model_source(model) or "MODEL")
    text_only = " --language-model-only" * ("vision_config" in config)
    return f"{command} serve {source} {layout.flags} --max-num-seqs {layout.batch}{text_only}"


def _launch_notes(args: argparse.Namespace, layout: Layout) -> Iterator[str]:
    if layout.servers > 1:
        yield f"Start {layout.servers} such servers, each on GPUs of its own, behind a balancer."
    if args.gpus // layout.servers > args.gpus_per_host:
        guide = "docs/connectors.md shows" if layout.ffn else "vLLM's manual shows"
        yield f"Spread a server's ranks over the hosts as {guide}."


def _print_table(layouts: list[Layout]) -> None:
    row = "{:<30}{:>10}{:>9}{:>7}{:>10}{:>9}  {:<12}{}".format
    print(
        row(
            "layout",
            "tok/s/GPU",
            "TPOT ms",
            "batch",
            "attn GiB",
            "FFN GiB",
            "bottleneck",
            "batch limit",
        )
    )
    for x in layouts:
        memory = f"{x.attention_gib:.0f}", f"{x.ffn_gib:.0f}" if x.ffn else "-"
        speed = f"{x.tokens_per_gpu_s:.0f}", f"{x.tpot_ms:.1f}"
        print(row(x.name, *speed, x.batch, *memory, x.bottleneck, x.batch_limit))


def _check(args: argparse.Namespace) -> None:
    for name in ("gpus", "context", "tpot_ms", "gpus_per_host", "network_gbps"):
        most = MAX_GPUS if "gpus" in name else 1e9
        if not 0 < getattr(args, name) <= most:
            raise ConfigError(f"--{name.replace('_', '-')} must be above 0 and at most {most:.0f}.")
    if args.plot is not None and args.plot.suffix.lower() != ".svg":
        raise ConfigError(f"--plot draws SVG. Name the file {args.plot.stem}.svg.")


def _fitted(costs: Costs, paths: list[Path]) -> tuple[Costs, dict[str, Any]]:
    """`costs` for the profiles' GPU, and how well the profiles are predicted."""
    profiles = [read_profile(path) for path in paths]
    names = sorted({profile.hardware.name for profile in profiles})
    found = [
        measurement
        for profile, path in zip(profiles, paths, strict=True)
        for measurement in measurements(profile, str(path), costs.gpu)
    ]
    if names[1:]:
        raise ConfigError(f"The profiles are of {' and '.join(names)}. Give those of one GPU.")
    for profile, path in zip(profiles, paths, strict=True):
        if profile.flags:
            print(
                f"afd: warning: {path} was measured with {shlex.join(profile.flags)}. The plan "
                "takes its speed, but still assumes a 16-bit cache and the config.json as it is.",
                file=sys.stderr,
            )
    tuning = fit(found)
    report = {
        "gpu": names[0],
        "measurements": len(found),
        "largest_error": max(abs(x.error(tuning)) for x in found),
        "largest_error_before": max(abs(x.error(costs.tuning)) for x in found),
    }
    return dataclasses.replace(costs, gpu=gpu_of(profiles[0], costs.gpu), tuning=tuning), report


def run(args: argparse.Namespace, flags: list[str]) -> int:
    """Returns 1 if nothing fits."""
    _check(args)
    config = read_config(args.model)
    shape, positions = shape_of(config), config.get("max_position_embeddings")
    if isinstance(positions, int) and args.context > positions:
        print(
            f"afd: warning: --context is beyond the {positions} positions in config.json.",
            file=sys.stderr,
        )
    costs = Costs(shape, GPUS[args.gpu], args.context, args.gpus_per_host, args.network_gbps)
    costs, fitted = _fitted(costs, args.profile) if args.profile else (costs, None)
    search = Search(costs, args.gpus, args.tpot_ms / 1000)
    split, plain = search.split(), search.plain()
    sentence, best = verdict(split, plain)
    launch = best and _launch_line(args.model, config, best)
    gpu = fitted["gpu"] if fitted else args.gpu.upper()
    title = f"{args.gpus} x {gpu}, context {args.context}, {args.tpot_ms:g} ms a token"
    if args.plot is not None:
        try:
            args.plot.write_text(sweep_svg(title, args.gpus, split, plain))
        except OSError as error:
            raise ConfigError(f"Cannot write {args.plot}: {error.strerror}.") from None
    if args.json:
        plan = {"version": PLAN_VERSION, "projected": True, "verdict": sentence, "launch": launch}
        found = {"afd": [x._asdict() for x in split], "plain": [x._asdict() for x in plain]}
        print(json.dumps(plan | {"fit": fitted} | found, indent=2))
        return int(best is None)
    print(f"Projected decoding, not measured: {title}\n")
    if fitted:
        print(
            "Fitted to {measurements} measurements, to within {largest_error:.0%}. The built-in "
            "constants predict them to within {largest_error_before:.0%}.\n".format(**fitted)
        )
    if best is not None:
        _print_table(sorted(split[:ROWS] + plain[:1], key=lambda x: -x.tokens_per_gpu_s))
    print(f"\n{sentence}")
    if best is not None:
        print(f"\n  {launch}")
        for note in _launch_notes(args, best):
            print(f"\n{note}")
    return int(best is None)
