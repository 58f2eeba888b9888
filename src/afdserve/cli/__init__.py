"""The `afd` command. It imports torch and vLLM only to become a rank or to measure one."""

import argparse
import io
import os
import signal
import sys
from typing import Any, NoReturn

from afdserve import __version__
from afdserve.cli import bench, doctor, ffn, plan, serve, status
from afdserve.cli.config_file import expand_config
from afdserve.errors import AfdError, ConfigError, report
from afdserve.vllm_plugin.command_lines import LIST_FLAGS

COMMANDS = (serve, ffn, status, doctor, plan, bench)
"""Each has HELP, EPILOG, and `add_arguments`, which sets the defaults `run` and `passes_flags`."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)
        self.set_defaults(parser=self)  # A command's replaces its parent's.

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def build_parser() -> Parser:
    parser = Parser(prog="afd", description="Attention-FFN disaggregation for vLLM.")
    parser.add_argument("--version", action="version", version=f"afdserve {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        command.add_arguments(commands.add_parser(name, help=command.HELP, epilog=command.EPILOG))
    return parser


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


def _run(written: list[str]) -> int:
    try:
        parser = build_parser()
        if written[:1] in (["serve"], ["ffn"]):
            written = [written[0], *expand_config(written[1:])]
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
    finally:
        print(end="", flush=True)


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be ASCII.
    try:
        return _run(sys.argv[1:] if arguments is None else arguments)
    except BrokenPipeError:  # The reader has left, as `head` does. Python flushes again at exit.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 128 + signal.SIGPIPE
