"""`--config FILE`: a YAML file of flags, as `vllm serve` takes one."""

import json
import os
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.command_lines import LIST_FLAGS, flag_value, has_flag, without_flags

ONE_WAY_SWITCHES = (
    "--async", "--enable-dbo", "--aggregate-engine-logging", "--disable-log-stats", "--grpc",
    "--data-parallel-multi-port-external-lb", "--headless",
)  # fmt: skip
"""The switches that have no `--no-` form."""


def _read(path: str) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Its values as YAML types them, and as written: a revision `0123` is not the number 83."""
    try:
        content = Path(path).read_bytes()
        typed, written = yaml.safe_load(content), yaml.load(content, yaml.BaseLoader)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"Line {mark.line + 1} of {path}" if mark else path
        reason = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise ConfigError(f"{where} is not YAML in UTF-8: {reason}. Mend it.") from None
    if typed is None:
        return {}, {}
    if not isinstance(typed, dict):
        raise ConfigError(f"{path} must give flags as keys, such as `max-model-len: 4096`.")
    return typed, written


def _word(typed: Any, written: Any) -> str:
    text = json.dumps(typed, default=str) if isinstance(typed, dict | list) else str(written)
    return os.fsdecode(text.encode(errors="replace"))  # Any locale can then pass it to a rank.


def _words(flag: str, typed: Any, written: Any) -> list[str]:
    if isinstance(typed, str):
        typed = {"true": True, "false": False}.get(typed.strip().lower(), typed)
    if typed is True:
        return [flag]
    if typed is False:
        opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
        return [] if flag in ONE_WAY_SWITCHES else [opposite]
    if typed is None or typed == []:
        return []
    if not isinstance(typed, list):
        return [flag, _word(typed, written)]
    items = list(map(_word, typed, written))
    return [flag, ",".join(items)] if flag in LIST_FLAGS else [flag, *items]


def expand_config(arguments: list[str]) -> list[str]:
    """`arguments` follow the command's name. Where they and the file give a flag, they win."""
    if not has_flag(arguments, "--config"):
        return arguments
    if not (path := flag_value(arguments, "--config")):
        raise ConfigError("--config needs the path of a YAML file.")
    typed, written = _read(path)
    rest, flags = without_flags(arguments, ["--config"]), []
    model = [rest.pop(0)] if rest and not rest[0].startswith("-") else []
    for key, value in typed.items():
        name, dot, inner = str(key).strip().lstrip("-").partition(".")
        name, text = name.replace("_", "-"), written.get(key, value)
        if name == "config":
            raise ConfigError(f"{path} names another config file. Put their keys in one.")
        if name == "model":
            model = model or _words("", value, text)[1:2]
        elif f"--no-{name}" in rest and f"--{name}" in ONE_WAY_SWITCHES:
            rest.remove(f"--no-{name}")
        elif dot or not has_flag(rest, f"--{name}"):
            flags += _words(f"--{name}{dot}{inner}", value, text)
    if not model:
        raise ConfigError(f"Name the model, before any flag or under `model` in {path}.")
    return [*model, *flags, *rest]
