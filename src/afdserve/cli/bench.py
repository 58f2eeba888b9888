"""The `afd bench` command: its flags, and the model that it measures."""

import argparse
import contextlib
import importlib
import json
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from afdserve.backends.devices import find_accelerators
from afdserve.bench.child import run_child
from afdserve.bench.defaults import defaults_for
from afdserve.cli.arguments import list_of, one_of, whole
from afdserve.config import MAX_FFN_RANKS, MAX_LANE_TOKENS, parse_room
from afdserve.errors import ConfigError
from afdserve.experts import MAX_BATCH_REQUESTS
from afdserve.plan.profile import DTYPE_NAMES, Hardware, Profile
from afdserve.plan.shape import model_source, read_config, shape_of

HELP = "measure a role beside vLLM, on this host"
EPILOG = None
ROUTINGS = ("uniform", "skewed")


def _point(text: str) -> tuple[int, int]:
    batch, cross, context = text.lower().partition("x")
    if not cross:
        raise argparse.ArgumentTypeError(f"{text!r} is not BATCHxCONTEXT, such as 128x4096")
    return whole(1, MAX_LANE_TOKENS)(batch), whole(1, 1 << 24)(context)


def _room(text: str) -> str:
    try:
        parse_room(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} will not do: {error}") from None
    return text


def _size(text: str) -> int:
    if not (size := parse_room(_room(text)).bytes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 16G")
    return size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    kinds = parser.add_subparsers(required=True, metavar="KIND", dest="kind")

    def kind(name: str, text: str, *, engines: bool = False) -> Callable[..., None]:
        epilog = "Any other flag is passed to vLLM." if engines else None
        own = kinds.add_parser(name, help=text, description=text, epilog=epilog)
        own.set_defaults(passes_flags=engines)
        own.add_argument(
            "model", nargs="?", metavar="MODEL",
            help="a folder with a config.json, or a Hugging Face name. Weights are seeded "
            "(default: Qwen3-30B-A3B's shape, or without a GPU a small one)",
        )  # fmt: skip
        own.add_argument("--json", action="store_true", help="print a profile for `afd plan`")

        def add(flag: str, text: str, **more: Any) -> None:
            if "type" in more:
                text += " (default %(default)s)" * ("default" in more)
                more.setdefault("metavar", "LIST")
            own.add_argument(flag, help=text, **more)

        return add

    tokens, steps = list_of(whole(1, MAX_LANE_TOKENS)), {"type": whole(1, 10_000), "metavar": "N"}
    dtype = one_of(*DTYPE_NAMES, bfloat16="bf16", float16="fp16", half="fp16")
    add = kind("experts", "one layer's expert kernels, against vLLM's")
    add("--tokens", "in a batch", type=tokens, default="1,8,32,128,512,1024,4096")
    add("--dtype", "of bf16, fp16 and fp8 (default bf16,fp8)", type=list_of(dtype))
    add(
        "--routing",
        "how experts are drawn",
        type=list_of(one_of(*ROUTINGS)),
        default="uniform,skewed",
    )
    add(
        "--shards", "of which the first is measured",
        type=whole(1, MAX_LANE_TOKENS), default=1, metavar="N",
    )  # fmt: skip
    add("--tune-vllm", "also search for vLLM's best tile", action="store_true")

    add = kind("attention", "an attention rank alone, against plain vLLM", engines=True)
    add("--points", "as BATCHxCONTEXT", type=list_of(_point), default="1x64,16x64,128x64,128x4096")
    add("--steps", "timed at each point", default=24, **steps)
    add("--shards", "that answer", type=whole(1, MAX_FFN_RANKS), default=1, metavar="N")
    add("--no-plain", "leave out plain vLLM, for a model that it cannot hold", action="store_true")
    add("--no-dbo", "leave out micro-batches", action="store_true")

    add = kind("ffn", "an FFN rank alone, against its kernel")
    add("--senders", "attention ranks", type=whole(1, MAX_BATCH_REQUESTS), default=8, metavar="N")
    add("--tokens", "in a request", type=tokens, default="64")
    add("--lanes", "for each sender; 2 is DBO", type=list_of(whole(1, 2)), default="1,2")
    add("--dtype", "bf16, fp16 or fp8", type=dtype, default="bf16", metavar="NAME")
    size = {"type": whole(1, MAX_LANE_TOKENS), "metavar": "N"}
    add("--shards", "of which the rank holds one", default=1, **size)
    add("--host-lanes", "keep the rows in host memory, as over TCP", action="store_true")
    add("--flood", "also run beside a tenant that sends requests of so many tokens", **size)
    add("--piece-tokens", "the rank's piece_tokens, for --flood (default: the device's)", **size)
    add("--steps", "by each sender", default=40, **steps)
    add(
        "--attention-us",
        "a sender's time for a layer",
        type=whole(1, 10**6),
        default=90,
        metavar="T",
    )

    add = kind("serve", "`afd serve` against `vllm serve`, through the API", engines=True)
    add("--points", "as BATCHxCONTEXT", type=list_of(_point), default="1x16,16x16,64x16,128x16")
    add("--steps", "timed at each point", default=32, **steps)
    add("--prompt", "also time the first token after so many", **size)
    add(
        "--afd-flags", "for `afd serve` alone, such as --afd-flags='--ffn 2'",
        type=shlex.split, metavar="TEXT",
    )  # fmt: skip

    add = kind("offload", "a model larger than the GPU, against vLLM's offload", engines=True)
    add("--cap", "of GPU memory for each side", type=_size, default="16G", metavar="SIZE")
    add("--resident-experts", "as for `afd serve`", type=_room, default="auto", metavar="V")
    add("--batches", "whose decode step is timed", type=tokens, default="1,8,32")
    add("--prompts", "lengths whose first token is timed", type=tokens, default="512,4096")
    add("--steps", "timed at each batch", default=64, **steps)
    add("--no-plain", "leave out vLLM", action="store_true")


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """vLLM logs to standard output, where only the result belongs."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def run(args: argparse.Namespace, flags: list[str]) -> int:
    defaults = defaults_for(find_accelerators().backend)
    config = read_config(args.model) if args.model else defaults.model
    shape = shape_of(config)
    if not args.passes_flags and (shape.expert_matrices != 3 or shape.expert_latent):
        raise ConfigError(
            f"afd bench {args.kind} draws only gated experts of the model's width. Use "
            "`afd bench serve`."
        )
    with tempfile.TemporaryDirectory() as folder, _output_to_stderr():
        Path(folder, "config.json").write_text(json.dumps(config))
        args.source, args.flags = model_source(args.model or folder) or folder, flags

        import torch

        from afdserve.bench import timing

        device = torch.device(defaults.device)
        if args.passes_flags:  # Engines size their caches by what is free, so hold no GPU memory.
            hardware = Hardware(**run_child(timing.__name__, device_name=str(device)))
        else:
            hardware = Hardware(**timing.measure(str(device)))
        measure = importlib.import_module(f"afdserve.bench.{args.kind}").run
        try:
            rows, summary = measure(args, shape, device, hardware)
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"The benchmark ran out of memory on {hardware.name}. Stop what else uses it, or "
                "ask for a smaller model or fewer tokens."
            ) from None
    profile = Profile(
        kind=args.kind, model=args.model or defaults.model_name, shape=shape, hardware=hardware,
        rows=rows, flags=flags, summary=summary,
    )  # fmt: skip
    print(profile.as_table(), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(profile.as_json())
    return 0
