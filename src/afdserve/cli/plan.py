"""The `afd plan` command: its flags, and the check against published points."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from afdserve.cli.arguments import host, list_of, whole
from afdserve.config import suggestion
from afdserve.errors import ConfigError
from afdserve.plan.costs import Gpu
from afdserve.plan.gpus import GPUS, key_of
from afdserve.plan.load import DECODE, MAX_BATCH, PHASES
from afdserve.plan.published import check
from afdserve.plan.question import answer
from afdserve.plan.report import check_lines

HELP = "project whether AFD pays, and at which ratio"
EPILOG = f"Cards: {', '.join(GPUS)}."
MAX_GPUS = 1024
LIMITS = {
    "gpus": MAX_GPUS, "gpus_per_host": MAX_GPUS, "context": 1e9, "tpot_ms": 1e9,
    "network_gbps": 1e9,
}  # fmt: skip


def _gpu(text: str) -> Gpu:
    if key_of(text) not in GPUS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a known card. {suggestion(key_of(text), GPUS)} For another card, "
            "give --profile"
        )
    return GPUS[key_of(text)]


def _number(least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least:g} to {most:g}")
        return value

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run, passes_flags=False)
    positive = _number(0.001, 1e6)
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a config.json, its folder, or a Hugging Face name",
    )
    add(
        "--layout",
        metavar="NAME",
        help="print the commands of this one, or the best `afd` or `plain`",
    )
    add(
        "--hosts",
        type=list_of(host),
        default=[],
        metavar="LIST",
        help="addresses, for the commands",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the sweep of ratios as SVG")
    add("--json", action="store_true", help="print every layout as JSON")

    add = parser.add_argument_group("the hardware").add_argument
    add("--gpus", type=int, metavar="N", help="of both roles together")
    add("--gpu", type=_gpu, metavar="CARD", help="default h100")
    add("--ffn-gpu", type=_gpu, metavar="CARD", help="another card for the FFN ranks")
    add("--price", type=positive, metavar="X", help="of a GPU for an hour")
    add("--ffn-price", type=positive, metavar="X", help="of that other card")
    add("--gpus-per-host", type=int, metavar="N", help="default 8, or 4 for gb200")
    add(
        "--network-gbps",
        type=float,
        metavar="X",
        help="for each GPU (default: as the card's usual)",
    )
    profiles: dict[str, Any] = {"type": Path, "action": "append", "default": [], "metavar": "FILE"}
    add(
        "--profile", help="from `afd bench KIND --json`: plan for that card; repeatable", **profiles
    )
    add("--ffn-profile", help="the same for the FFN ranks' card", **profiles)

    add = parser.add_argument_group("the requests").add_argument
    add("--phase", type=str.lower, choices=PHASES, default=DECODE, help="default decode")
    add("--context", type=int, default=8192, help="mean tokens in a request (default 8192)")
    add("--output", type=whole(1, 1 << 24), default=1024, metavar="N",
        help="mean tokens in an answer, for --phase both (default 1024)")  # fmt: skip
    add("--spread", type=_number(0, 4), default=0.5, metavar="X",
        help="standard deviation of the lengths, over their mean (default 0.5)")  # fmt: skip
    add("--tpot-ms", type=float, default=50.0, help="limit on the time per token (default 50)")
    add("--max-batch", type=whole(1, MAX_BATCH), default=MAX_BATCH, metavar="N",
        help="the most requests that an engine gets at once")  # fmt: skip
    add("--kv-cache-dtype", type=str.lower, choices=("auto", "fp8"), default="auto",
        help="auto is 16 bits")  # fmt: skip

    add = parser.add_argument_group("one or two GPUs with host memory").add_argument
    add("--host-gib", type=positive, metavar="X", help="free for experts (default: enough)")
    add("--hit-rate", type=_number(0, 1), metavar="X", help="share of picks that are resident")
    add("--fetch-rate", type=positive, metavar="X", help="GB/s over PCIe, as the server logs it")
    add("--cores-rate", type=positive, metavar="X", help="GB/s of the cores, likewise")

    add = parser.add_argument_group("checking the planner").add_argument
    add("--check", type=Path, metavar="POINTS", help="predict the measurements in this file")
    add("--models", type=Path, metavar="FOLDER", help="has a folder for each of their configs")


def _refuse_mistakes(args: argparse.Namespace) -> None:
    if args.model is None or args.gpus is None or args.models:
        args.parser.error("give MODEL and --gpus, or --check and --models")
    for name, most in LIMITS.items():
        if (value := getattr(args, name)) is not None and not 0 < value <= most:
            raise ConfigError(f"--{name.replace('_', '-')} must be above 0 and at most {most:.0f}.")
    if args.plot is not None and args.plot.suffix.lower() != ".svg":
        raise ConfigError(f"--plot draws SVG. Name the file {args.plot.stem}.svg.")
    is_unlike = bool(args.ffn_gpu or args.ffn_profile)
    if is_unlike and not (args.price and args.ffn_price):
        raise ConfigError("Unlike cards are ranked by their cost. Give --price and --ffn-price.")
    if args.ffn_price and not is_unlike:
        raise ConfigError("--ffn-price is for another kind of card. Add --ffn-gpu, or drop it.")
    if args.phase == PHASES[-1] and args.output >= 2 * args.context:
        raise ConfigError(
            "--context is the prompt and half the answer, so it must be above half of --output."
        )


def run(args: argparse.Namespace, flags: list[str]) -> int:
    """Returns 1 if nothing fits."""
    if args.check is None:
        _refuse_mistakes(args)
        return answer(args)
    if args.models is None or args.model is not None:
        args.parser.error("--check takes --models FOLDER, and no MODEL")
    result = check(args.check, args.models)
    print(json.dumps(result, indent=2) if args.json else "\n".join(check_lines(result)))
    return 0
