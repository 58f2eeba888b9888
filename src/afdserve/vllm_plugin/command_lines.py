"""The command lines and environments of the two roles."""

import argparse
import itertools
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

from afdserve.config import DEFAULT_API_PORT, AfdConfig
from afdserve.errors import ConfigError
from afdserve.logs import log

AFD = (sys.executable, "-m", "afdserve")
VLLM = (sys.executable, "-m", "vllm.entrypoints.cli.main")
SEEDED_FORMAT = "afd_seeded"
SEEDED_SWITCH = "AFD_SEEDED_FORMAT"
"""Set for the workers of a server that was given `--load-format afd_seeded`."""
SETTING_FLAGS = {
    "--ffn-replicas": ("ffn_replicas", "R", "copies of each shard (default 1)"),
    "--ffn-ranks": ("ffn_ranks", "LIST", "start only these FFN ranks, such as 0-7"),
    "--ffn-endpoints": ("ffn_endpoints", "LIST", "host:port of every FFN rank"),
    "--attention-devices": ("attention_devices", "LIST", "such as 0,1 or cpu"),
    "--ffn-devices": ("ffn_devices", "LIST", "such as 2,3 or cpu"),
    "--resident-experts": (
        "resident_experts",
        "V",
        "kept on each attention device: 20%%, 12G, 0 or auto (default)",
    ),
    "--resident-layers": ("resident_layers", "N", "expert layers kept only there, or all"),
    "--tenant": ("tenant", "NAME", "this server in status and metrics (default: its model's name)"),
    "--connector": ("connector", "NAME", "auto (default), local, network or collective"),
    "--afd-host": ("host", "H", "where FFN rank 0 listens (default 127.0.0.1)"),
    "--afd-bind-host": ("bind_host", "H", "where FFN ranks listen, if not where they are dialled"),
    "--afd-port": ("port", "P", "FFN rank r listens on P + r (default 1239)"),
}
"""Flags that set a key of `additional_config["afd"]`."""
LIST_FLAGS = [flag for flag, (_, metavar, _) in SETTING_FLAGS.items() if metavar == "LIST"]
NODE_FLAGS = ("--nnodes", "-n")


def plugin_environment(base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """`base`, with the plugin switched on and no other switched off."""
    if "VLLM_PLUGINS" in base:
        names = [name for name in base["VLLM_PLUGINS"].split(",") if name]
    else:
        groups = ("vllm.platform_plugins", "vllm.general_plugins")
        names = [entry.name for group in groups for entry in entry_points(group=group)]
    return {**base, "VLLM_PLUGINS": ",".join(dict.fromkeys(["afd", *names]))}


def additional_config(others: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    return ["--additional-config", json.dumps({**others, "afd": settings})]


def without_flags(arguments: Sequence[str], flags: Sequence[str]) -> list[str]:
    """`arguments` less each of `flags` with its value, in any of vLLM's spellings."""
    kept, skip = [], False
    for argument in arguments:
        name, equals, _ = argument.partition("=")
        if skip:
            skip = False
        elif name.replace("_", "-").split(".")[0] in flags:
            skip = not equals
        else:
            kept.append(argument)
    return kept


def has_flag(arguments: Sequence[str], *flags: str) -> bool:
    return without_flags(arguments, flags) != list(arguments)


def flag_value(arguments: Sequence[str], *flags: str) -> str | None:
    """What the last of `flags` is given, in any of vLLM's spellings but the dotted one."""
    found = None
    for argument, following in itertools.pairwise([*arguments, "--"]):
        name, equals, value = argument.partition("=")
        if name.replace("_", "-") in flags:
            found = value if equals else None if following.startswith("--") else following
    return found


def number_of_flag(arguments: Sequence[str], flag: str) -> float | None:
    """As vLLM reads `0.9`, `32k` and `32K`. None for anything else, such as `auto`."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)([kmgtKMGT]?)", flag_value(arguments, flag) or "")
    if found is None:
        return None
    power = " kmgt".index(found[2].lower() or " ")
    return float(found[1]) * float((1024 if found[2].isupper() else 1000) ** power)


def _own_ffn_ranks(args: argparse.Namespace, ranks: int) -> range | None:
    """This host's part of them, where vLLM's flags spread the command over several hosts."""
    if args.nnodes > 1:
        if ranks % args.nnodes:
            raise ConfigError(f"{ranks} FFN ranks do not divide among --nnodes {args.nnodes}.")
        each = ranks // args.nnodes
        return range(args.node_rank * each, (args.node_rank + 1) * each)
    if args.data_parallel_size_local is None:
        return None
    first = (args.data_parallel_start_rank or 0) * args.tensor_parallel_size
    return range(first, first + args.data_parallel_size_local * args.tensor_parallel_size)


def ffn_host_command(args: argparse.Namespace, config: AfdConfig, written: list[str]) -> list[str]:
    """The `afd serve` that does what `vllm serve WRITTEN` with the role "ffn" asks for.

    That is one FFN rank for each of the command's DP x TP devices on this host.
    """
    devices = args.data_parallel_size * args.tensor_parallel_size
    if config.num_ffn_ranks is None and devices % config.ffn_replicas and devices > 1:
        raise ConfigError(
            f"{devices} devices do not divide into {config.ffn_replicas} replicas. Change DP, TP "
            "or ffn_replicas."
        )
    shards = config.num_ffn_ranks or (len(config.ffn_endpoints) or devices) // config.ffn_replicas
    settings = {**args.additional_config["afd"], "num_ffn_ranks": max(shards, 1)}
    if not config.ffn_ranks and (own := _own_ffn_ranks(args, shards * config.ffn_replicas)):
        settings["ffn_ranks"] = list(own)
    elif not config.ffn_ranks and devices not in (1, shards * config.ffn_replicas):
        log.warning("num_ffn_ranks is %d, so it counts and DP x TP (%d) does not.", shards, devices)
    if args.device_ids and not config.ffn_devices:
        settings["ffn_devices"] = args.device_ids

    model = args.model_tag or args.model
    rest = without_flags(written, ("--additional-config", "--model", "--host", "--port"))
    if rest[:1] == [model]:
        del rest[0]
    # Both roles default to port 8000, so the FFN side takes a port only when it is given one.
    given_port = args.port != DEFAULT_API_PORT or has_flag(written, "--port")
    health = ["--port", str(args.port), "--host", args.host or "0.0.0.0"] if given_port else []
    return [
        *AFD, "serve", model, "--attention", "0", *health,
        *additional_config(args.additional_config, settings), *rest,
    ]  # fmt: skip
