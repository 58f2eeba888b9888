"""`afd doctor`."""

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from afdserve.backends.devices import Accelerators, find_accelerators
from afdserve.cli.arguments import one_of
from afdserve.config import (
    ALL_LAYERS,
    CPU,
    DEFAULT_API_PORT,
    DEFAULT_PORT,
    parse_config,
    parse_devices,
)
from afdserve.doctor import Finding, Needs, examine
from afdserve.errors import ConfigError
from afdserve.launch.checkpoint import read_checkpoint
from afdserve.launch.deployment import LaunchOptions

HELP = "check this host, and list every problem"
EPILOG = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run, passes_flags=False)
    parser.add_argument("model", nargs="?", metavar="MODEL", help="also check this name or folder")
    for role in ("attention", "ffn"):
        parser.add_argument(
            f"--{role}-devices", metavar="LIST", help="one for each rank, such as 0,1 or cpu"
        )
    dtype = one_of("auto", "bfloat16", "float16", "float32", half="float16", float="float32")
    parser.add_argument("--dtype", type=dtype, default="auto", help="float32 needs twice as much")
    parser.add_argument(
        "--port", type=int, default=DEFAULT_API_PORT, metavar="P", help="of the API"
    )
    parser.add_argument("--afd-port", type=int, default=DEFAULT_PORT, metavar="P", help="of FFN 0")
    parser.add_argument("--gsm8k", action="store_true", help="also check lm-eval and its data")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _needs(args: argparse.Namespace, found: Accelerators) -> Needs:
    first, second = (0, 1 % found.count) if found.count else (CPU, CPU)
    try:
        attention = parse_devices(args.attention_devices or first) or (first,)
        ffn = parse_devices(args.ffn_devices or second) or (second,)
    except ValueError as error:
        raise ConfigError(f"A list of devices is wrong: {error}.") from None
    ports = [(args.port, "--port")] + [(args.afd_port + r, "--afd-port") for r in range(len(ffn))]
    for port, flag in ports:
        if not 0 < port < 65536:
            raise ConfigError(f"There is no port {port}. Give {flag} a number from 1 to 65535.")
    folder = os.environ.get("AFD_GSM8K_DIR")
    return Needs(
        found.backend,
        attention,
        ffn,
        ports=ports,
        model=args.model,
        dtype=args.dtype,
        gsm8k_samples=1 if args.gsm8k else None,
        gsm8k_dir=Path(folder) if folder else None,
    )


def _on_one_gpu(needs: Needs, found: Accelerators) -> tuple[Needs, list[Finding]]:
    """Where `afd serve` would put the experts, if it is given no layout."""
    from afdserve.plan.memory import divide_memory

    in_host_memory, flags = replace(needs, ffn=(CPU,)), ["--dtype", needs.dtype]
    if needs.model is None:
        return in_host_memory, []
    try:
        checkpoint = read_checkpoint(needs.model)
        options = LaunchOptions(needs.model, {}, vllm_flags=flags, checkpoint=checkpoint)
        config = parse_config(divide_memory(options, found).settings)
    except ConfigError as error:
        return replace(in_host_memory, is_sized=True), [Finding("layout", "problem", str(error))]
    if not config.ffn_devices:
        return needs, [Finding("layout", "ok", "both roles will share the GPU")]
    layers = config.resident_layers
    if layers == ALL_LAYERS:
        return replace(needs, ffn=(), is_sized=True), [Finding("layout", "ok", "all on the GPU")]
    text = "experts in host memory" + f", but for {layers} layers on the GPU" * bool(layers)
    return replace(in_host_memory, is_sized=bool(layers)), [Finding("layout", "ok", text)]


def _examine(args: argparse.Namespace) -> list[Finding]:
    try:
        found = find_accelerators()
    except ConfigError:  # `examine` lists it among the other problems.
        found = Accelerators(CPU, 0)
    needs = _needs(args, found)
    if found.count != 1 or not needs.gpus or args.attention_devices or args.ffn_devices:
        return examine(needs)
    needs, layout = _on_one_gpu(needs, found)
    findings = examine(needs)
    return findings + [x for x in layout if x.text not in {other.text for other in findings}]


def run(args: argparse.Namespace, flags: list[str]) -> int:
    """Returns 1 if there is any problem."""
    findings = _examine(args)
    problems = sum(finding.level == "problem" for finding in findings)
    if args.json:
        report: dict[str, Any] = {"version": 1, "findings": [item._asdict() for item in findings]}
        print(json.dumps(report, indent=2))
    else:
        for subject, level, text in findings:
            print(f"{level:<8}{subject:<12}{text}")
        print(f"\nProblems: {problems}." if problems else "\nNo problem found.")
    return 1 if problems else 0
