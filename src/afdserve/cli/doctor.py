"""`afd doctor`."""

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from afdserve.backends.devices import Accelerators, find_accelerators
from afdserve.cli.arguments import one_of
from afdserve.config import CPU, DEFAULT_API_PORT, DEFAULT_PORT, parse_devices
from afdserve.doctor import Finding, Needs, examine
from afdserve.errors import ConfigError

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


def _examine(args: argparse.Namespace) -> list[Finding]:
    try:
        found = find_accelerators()
    except ConfigError:  # `examine` lists it among the other problems.
        found = Accelerators(CPU, 0)
    needs = _needs(args, found)
    if found.count != 1 or not needs.gpus or args.attention_devices or args.ffn_devices:
        return examine(needs)
    return examine(replace(needs, ffn=(CPU,), is_open=True))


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
