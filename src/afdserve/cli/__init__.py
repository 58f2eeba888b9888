"""The `afd` command. It imports torch and vLLM only to become a rank or to measure one."""

import argparse
import json
import sys
from typing import Any, NoReturn

from afdserve import __version__, doctor
from afdserve.cli import bench
from afdserve.cli import plan as planner
from afdserve.cli.arguments import host, port, whole
from afdserve.config import (
    KEY_ALIASES,
    parse_config,
    parse_devices,
    parse_each,
    refuse_unwrapped,
)
from afdserve.doctor.sources import check_model_path
from afdserve.errors import AfdError, ConfigError, report
from afdserve.launch.deployment import DRAIN_S, Wishes, plan_deployment
from afdserve.vllm_plugin.command_lines import has_flag

SETTING_FLAGS = {
    "--ffn-replicas": ("ffn_replicas", "R", "copies of each shard (default 1)"),
    "--ffn-ranks": ("ffn_ranks", "LIST", "start only these FFN ranks, such as 0-7"),
    "--ffn-endpoints": ("ffn_endpoints", "LIST", "host:port of every FFN rank"),
    "--attention-devices": ("attention_devices", "LIST", "such as 0,1 or cpu"),
    "--ffn-devices": ("ffn_devices", "LIST", "such as 2,3 or cpu"),
    "--connector": ("connector", "NAME", "auto (default), local, network or collective"),
    "--afd-host": ("host", "H", "where FFN rank 0 listens (default 127.0.0.1)"),
    "--afd-port": ("port", "P", "FFN rank r listens on P + r (default 1239)"),
}
"""Flags that set a key of `additional_config["afd"]`."""
LIST_FLAGS = [flag for flag, (_, metavar, _) in SETTING_FLAGS.items() if metavar == "LIST"]


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)
        self.set_defaults(parser=self)  # A command's replaces its parent's.

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


_count, _size = whole(0, 4096), whole(1, 4096)


def _add_settings(parser: argparse.ArgumentParser, *flags: str) -> None:
    for flag in flags:
        key, metavar, text = SETTING_FLAGS[flag]
        parser.add_argument(flag, dest=f"afd_{key}", metavar=metavar, help=text)


def _add_rank_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder")
    parser.add_argument("--ffn", type=_count, metavar="M", help="shards of the experts (default 1)")
    parser.add_argument(
        "--async", dest="afd_async", action="store_const", const=True,
        help="FFN ranks wait for nobody, which suits prefill",
    )  # fmt: skip
    parser.add_argument(
        "--additional-config", "--additional_config", default="{}", metavar="JSON",
        help='more settings, under "afd"',
    )  # fmt: skip


def build_parser() -> Parser:
    parser = Parser(prog="afd", description="Attention-FFN disaggregation for vLLM.")
    parser.add_argument("--version", action="version", version=f"afdserve {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser(
        "serve", help="start this host's ranks", epilog="Any other flag is passed to vLLM."
    )
    serve.set_defaults(run=_serve, passes_flags=True)
    _add_rank_flags(serve)
    serve.add_argument("--attention", type=_count, metavar="N", help="ranks, DP x TP (default 1)")
    _add_settings(serve, *SETTING_FLAGS)
    serve.add_argument(
        "--enable-dbo", dest="afd_enable_dbo", action="store_const", const=True,
        help="run each step as two overlapping micro-batches",
    )  # fmt: skip
    serve.add_argument(
        "--host", type=host, default="127.0.0.1", metavar="H", help="of the API (default 127.0.0.1)"
    )
    serve.add_argument("--port", type=port, metavar="P", help="of the API (default 8000)")
    serve.add_argument(
        "--ffn-http-port", type=port, metavar="P",
        help="/health and /metrics of the FFN ranks (with --attention 0, default --port)",
    )  # fmt: skip
    serve.add_argument(
        "--shutdown-timeout", type=_count, default=DRAIN_S, metavar="S",
        help=f"seconds that requests get to finish after a signal (default {DRAIN_S})",
    )  # fmt: skip
    for short, name, parse in (
        ("-tp", "tensor_parallel_size", _size),
        ("-dp", "data_parallel_size", _size),
        ("-dpl", "data_parallel_size_local", _count),
    ):
        spellings = f"--{name.replace('_', '-')}", f"--{name}", short
        serve.add_argument(*spellings, type=parse, help=argparse.SUPPRESS)

    ffn = commands.add_parser(
        "ffn", help="run one FFN rank", epilog="Model flags such as --dtype are vLLM's."
    )
    ffn.set_defaults(run=_ffn, passes_flags=True)
    _add_rank_flags(ffn)
    ffn.add_argument("--rank", type=_count, default=0, metavar="R", help="holds shard R mod M")
    ffn.add_argument("--device", metavar="D", help="an accelerator's index, or cpu")
    _add_settings(ffn, "--ffn-replicas", "--ffn-endpoints", "--afd-host", "--afd-port")
    ffn.add_argument("--http-port", type=port, metavar="P", help="answer /health and /metrics here")

    status = commands.add_parser("status", help="show the ranks; exit 0 if every shard is served")
    status.set_defaults(run=_status, passes_flags=False, additional_config="{}", ffn=None)
    _add_settings(status, "--ffn-endpoints", "--afd-host", "--afd-port")
    form = status.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON instead of tables")
    form.add_argument("--watch", action="store_true", help="redraw every second, until Ctrl-C")

    check = commands.add_parser("doctor", help="check this host, and list every problem")
    check.set_defaults(run=lambda args, flags: doctor.run(args), passes_flags=False)
    doctor.add_arguments(check)

    plan = commands.add_parser("plan", help="project whether AFD pays, and at which ratio")
    plan.set_defaults(run=lambda args, flags: planner.run(args), passes_flags=False)
    planner.add_arguments(plan)

    measure = commands.add_parser("bench", help="measure a role beside vLLM, on this host")
    measure.set_defaults(run=bench.run)
    bench.add_arguments(measure)
    return parser


def _settings(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """The AFD settings, where flags override the additional config; and the rest of that."""
    try:
        others = json.loads(args.additional_config)
    except ValueError as error:
        raise ConfigError(f"--additional-config is not JSON ({error}). Check its quotes.") from None
    if not isinstance(others, dict):
        raise ConfigError('--additional-config must be an object, such as {"afd": {...}}.')
    written = others.pop("afd", {})
    refuse_unwrapped(others)
    parse_each(written)
    settings = {KEY_ALIASES.get(k, k): value for k, value in written.items() if value is not None}
    for name, value in vars(args).items():
        if name.startswith("afd_") and value is not None:
            settings[name.removeprefix("afd_")] = value
    if args.ffn:
        settings["num_ffn_ranks"] = args.ffn
    return settings, others


def _refuse_overridden(flags: list[str]) -> None:
    """vLLM flags that would undo, or lose to, those that `afd serve` gives the server."""
    fixes = {
        "--additional-config": "Write it as one JSON object, without dots",
        "--device-ids": "Use --attention-devices and --ffn-devices",
        "--config": "Give its settings as flags, or start each role with `vllm serve`",
        "--uds": "Use --host and --port, or start each role with `vllm serve`",
    }
    for flag, fix in fixes.items():
        if has_flag(flags, flag):
            raise ConfigError(f"afd serve cannot pass this {flag} on to vLLM. {fix}.")


def _serve(args: argparse.Namespace, flags: list[str]) -> int:
    from afdserve.backends.devices import find_accelerators
    from afdserve.launch.serve import serve

    check_model_path(args.model, flags)
    settings, others = _settings(args)
    if args.attention != 0:
        _refuse_overridden(flags)
        if parse_each(settings).get("role") == "ffn":
            raise ConfigError('afd serve starts both roles. For "ffn" alone, add --attention 0.')
    wishes = Wishes(
        args.model,
        settings,
        attention=args.attention,
        starts_ffn=args.ffn != 0,
        host=args.host,
        port=args.port,
        tensor_parallel=args.tensor_parallel_size or 1,
        data_parallel=args.data_parallel_size,
        data_parallel_local=args.data_parallel_size_local,
        drain_s=args.shutdown_timeout,
        ffn_http_port=args.ffn_http_port,
        other_config=others,
        vllm_flags=flags,
    )
    return serve(plan_deployment(wishes, find_accelerators()))


def _ffn(args: argparse.Namespace, flags: list[str]) -> int:
    from afdserve.launch.ffn import run_ffn_rank

    if args.ffn == 0:
        raise ConfigError("--ffn counts all shards, this rank's included, so it is at least 1.")
    try:
        (device,) = [None] if args.device is None else parse_devices(args.device)
    except ValueError:
        raise ConfigError(f"--device takes one index or cpu, not {args.device!r}.") from None
    check_model_path(args.model, flags)
    settings = _settings(args)[0]
    config = parse_config({**settings, "num_ffn_ranks": parse_config(settings).shards()})
    run_ffn_rank(config, args.rank, device, args.http_port, [args.model, *flags])


def _status(args: argparse.Namespace, flags: list[str]) -> int:
    from afdserve.monitor.status import read_status
    from afdserve.monitor.status_table import print_status, watch_status

    config = parse_config(_settings(args)[0])
    if args.watch:
        watch_status(lambda: read_status(config))
    status = read_status(config)
    if args.json:
        print(json.dumps(status.as_json(), indent=2))
    else:
        print_status(status)
    return 1 if status.unserved_shards else 0


def _join_lists(arguments: list[str]) -> list[str]:
    """Read an unquoted `--ffn-devices 0, 1` as one value."""
    joined: list[str] = []
    for argument in arguments:
        in_list = len(joined) >= 2 and joined[-2] in LIST_FLAGS and not argument.startswith("-")
        if in_list and (joined[-1].endswith(",") or argument.startswith(",")):
            joined[-1] += argument
        else:
            joined.append(argument)
    return joined


def _with_bench_model(arguments: list[str]) -> list[str]:
    """Give `afd bench KIND --flag value` an empty model, or the value would be taken for one."""
    if arguments[:1] == ["bench"] and arguments[2:3] == ["--json"] and arguments[3:]:
        return [*_with_bench_model([*arguments[:2], *arguments[3:]]), "--json"]
    if arguments[:1] == ["bench"] and arguments[2:] and arguments[2].startswith("-"):
        return [*arguments[:2], "", *arguments[2:]]
    return arguments


def main(arguments: list[str] | None = None) -> int:
    try:
        parser = build_parser()
        written = sys.argv[1:] if arguments is None else arguments
        args, flags = parser.parse_known_args(_join_lists(_with_bench_model(written)))
        if flags and not args.passes_flags:
            args.parser.error(f"unrecognized arguments: {' '.join(flags)}")
        if flags and args.run is not bench.run and written[1] != args.model:
            args.parser.error("give the model before any flag")
        return int(args.run(args, flags))
    except AfdError as error:
        return report(error)
    except KeyboardInterrupt:
        return 130
