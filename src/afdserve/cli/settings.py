"""The flags that several commands share, and the AFD settings that they amount to."""

import argparse
import json
from typing import Any

from afdserve.cli.arguments import whole
from afdserve.config import KEY_ALIASES, parse_each, refuse_unwrapped
from afdserve.errors import ConfigError
from afdserve.vllm_plugin.command_lines import SETTING_FLAGS

count, size = whole(0, 4096), whole(1, 4096)


def add_settings(parser: argparse.ArgumentParser, *flags: str) -> None:
    for flag in flags:
        key, metavar, text = SETTING_FLAGS[flag]
        parser.add_argument(flag, dest=f"afd_{key}", metavar=metavar, help=text)


def add_rank_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder")
    parser.add_argument("--config", metavar="FILE", help="flags in YAML; those given here win")
    parser.add_argument("--ffn", type=count, metavar="M", help="shards of the experts (default 1)")
    parser.add_argument(
        "--async", dest="afd_async", action="store_const", const=True,
        help="FFN ranks wait for nobody, which suits prefill",
    )  # fmt: skip
    parser.add_argument(
        "--additional-config", "--additional_config", default="{}", metavar="JSON",
        help='more settings, under "afd"',
    )  # fmt: skip


def read_settings(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """The AFD settings, where flags override the additional config; and the rest of that."""
    try:
        others = json.loads(args.additional_config.removeprefix("\ufeff"))  # From `$(cat FILE)`.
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
