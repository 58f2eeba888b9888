"""`afd ffn`."""

import argparse

from afdserve.cli.arguments import port
from afdserve.cli.settings import add_rank_flags, add_settings, count, read_settings
from afdserve.config import parse_config, parse_devices
from afdserve.errors import ConfigError
from afdserve.vllm_plugin.choices import refuse_flags

HELP = "run one FFN rank"
EPILOG = "Model flags such as --dtype are vLLM's."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run, passes_flags=True)
    add_rank_flags(parser)
    parser.add_argument("--rank", type=count, default=0, metavar="R", help="holds shard R mod M")
    parser.add_argument("--device", metavar="D", help="an accelerator's index, or cpu")
    add_settings(parser, "--ffn-replicas", "--ffn-endpoints", "--afd-host", "--afd-port")
    add_settings(parser, "--afd-bind-host", "--connector", "--resident-experts")
    parser.add_argument(
        "--http-port", type=port, metavar="P", help="answer /health and /metrics here"
    )


def run(args: argparse.Namespace, flags: list[str]) -> int:
    from afdserve.launch.ffn import run_ffn_rank

    if args.ffn == 0:
        raise ConfigError("--ffn counts all shards, this rank's included, so it is at least 1.")
    try:
        (device,) = [None] if args.device is None else parse_devices(args.device)
    except ValueError:
        raise ConfigError(f"--device takes one index or cpu, not {args.device!r}.") from None
    refuse_flags(flags, runs_engine=False)
    settings = read_settings(args)[0]
    config = parse_config({**settings, "num_ffn_ranks": parse_config(settings).shards()})
    run_ffn_rank(config, args.rank, device, args.http_port, [args.model, *flags])
