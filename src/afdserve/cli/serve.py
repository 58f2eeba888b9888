"""`afd serve`."""

import argparse

from afdserve.cli.arguments import host, port
from afdserve.cli.settings import add_rank_flags, add_settings, count, read_settings, size
from afdserve.config import parse_each
from afdserve.errors import ConfigError
from afdserve.launch.checkpoint import read_checkpoint
from afdserve.launch.deployment import DRAIN_S, LaunchOptions, plan_deployment
from afdserve.vllm_plugin.choices import refuse_flags
from afdserve.vllm_plugin.command_lines import NODE_FLAGS, SETTING_FLAGS, flag_value, has_flag

HELP = "start this host's ranks"
EPILOG = "Any other flag is passed to vLLM."
ONE_ENGINE = ("--data-parallel-rank", "-dpn", "--data-parallel-external-lb", "-dpe")
"""With these, a server runs one of the data-parallel ranks, behind a balancer of the user's."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run, passes_flags=True)
    add_rank_flags(parser)
    parser.add_argument("--attention", type=count, metavar="N", help="ranks, DP x TP (default 1)")
    add_settings(parser, *SETTING_FLAGS)
    parser.add_argument(
        "--enable-dbo", dest="afd_enable_dbo", action="store_const", const=True,
        help="run each step as two overlapping micro-batches",
    )  # fmt: skip
    parser.add_argument(
        "--host", type=host, default="127.0.0.1", metavar="H", help="of the API (default 127.0.0.1)"
    )
    parser.add_argument("--port", type=port, metavar="P", help="of the API (default 8000)")
    parser.add_argument(
        "--ffn-http-port", type=port, metavar="P",
        help="/health and /metrics of the FFN ranks (with --attention 0, default --port)",
    )  # fmt: skip
    parser.add_argument(
        "--shutdown-timeout", type=count, default=DRAIN_S, metavar="S",
        help=f"seconds that requests get to finish after a signal (default {DRAIN_S})",
    )  # fmt: skip
    for short, name, parse in (
        ("-tp", "tensor_parallel_size", size),
        ("-dp", "data_parallel_size", size),
        ("-dpl", "data_parallel_size_local", count),
    ):
        spellings = f"--{name.replace('_', '-')}", f"--{name}", short
        parser.add_argument(*spellings, type=parse, help=argparse.SUPPRESS)


def _refuse_overridden(flags: list[str]) -> None:
    """vLLM flags that would undo, or lose to, those that `afd serve` gives the server."""
    fixes = {
        "--additional-config": "Write it as one JSON object, without dots",
        "--device-ids": "Use --attention-devices and --ffn-devices",
        "--uds": "Use --host and --port, or start each role with `vllm serve`",
    }
    for flag, fix in fixes.items():
        if has_flag(flags, flag):
            raise ConfigError(f"afd serve cannot pass this {flag} on to vLLM. {fix}.")
    if flag_value(flags, *NODE_FLAGS) not in (None, "1"):
        raise ConfigError(
            "afd serve does not take --nnodes. Spread attention over hosts with "
            "--data-parallel-size-local and --headless, or start each role with `vllm serve`."
        )


def run(args: argparse.Namespace, flags: list[str]) -> int:
    from afdserve.backends.devices import find_accelerators
    from afdserve.launch.serve import serve
    from afdserve.plan.memory import divide_memory

    refuse_flags(flags, runs_engine=args.attention != 0)
    settings, others = read_settings(args)
    if args.attention != 0:
        _refuse_overridden(flags)
        if parse_each(settings).get("role") == "ffn":
            raise ConfigError('afd serve starts both roles. For "ffn" alone, add --attention 0.')
    checkpoint = read_checkpoint(args.model, flags)
    options = LaunchOptions(
        args.model,
        settings,
        attention=args.attention,
        starts_ffn=args.ffn != 0,
        host=args.host,
        port=args.port,
        tensor_parallel=args.tensor_parallel_size or 1,
        data_parallel=args.data_parallel_size,
        data_parallel_local=1 if has_flag(flags, *ONE_ENGINE) else args.data_parallel_size_local,
        drain_s=args.shutdown_timeout,
        ffn_http_port=args.ffn_http_port,
        other_config=others,
        vllm_flags=flags,
        checkpoint=checkpoint,
    )
    found = find_accelerators()
    return serve(plan_deployment(divide_memory(options, found), found))
