"""vLLM's flags and variables, each in one class. Neither vLLM nor torch is imported here.

A choice goes by the name of its field, such as `load_format`, or by that of its variable.
"""

import difflib
import functools
import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from afdserve.errors import ConfigError
from afdserve.logs import log
from afdserve.vllm_plugin.choices import passed, refused
from afdserve.vllm_plugin.choices.fields import NESTED, Fields, chosen, is_on, read_fields, spelt
from afdserve.vllm_plugin.command_lines import SETTING_FLAGS
from afdserve.vllm_plugin.compat import is_tested


def classified() -> list[str]:
    """Every choice that has a class, as `name` or `name=value`."""
    texts = *passed.WORKS.values(), passed.UNTRIED, *passed.NO_CONCERN.values()
    values = [f"{name}={value}" for name, each in refused.VALUES.items() for value in each]
    return [*" ".join(texts).split(), *refused.SWITCHES, *refused.SIZES, *values, *refused.WARNINGS]


def for_ffn_rank(given: Fields) -> dict[str, Any]:
    """The fields of vLLM's arguments with which an FFN rank builds and loads its experts."""
    fields = {name: given[name] for name in passed.DECIDE_EXPERTS.split() if name in given}
    if fields["moe_backend"] == "auto":
        fields["moe_backend"] = given["kernel_config"].moe_backend
    if fields["load_format"] in passed.STRAIGHT_TO_GPU:
        fields["load_format"] = "safetensors"
    return fields


def _names() -> set[str]:
    return {re.split("[=.]", choice)[0] for choice in classified() if not choice.isupper()}


def fields_of(arguments: Sequence[str]) -> Fields:
    return read_fields(arguments, _names())


@functools.cache
def _warn(choice: str) -> None:
    name, _, value = choice.partition("=")
    log.warning("With %s, %s.", f"{spelt(name)} {value}".strip(), refused.WARNINGS[choice])


def warn_of_choices(given: Fields) -> None:
    for name, value in {**os.environ, **given}.items():
        for choice in {name, f"{name}={value}"} & refused.WARNINGS.keys():
            if is_on(value):
                _warn(choice)


def refuse_choices(given: Fields, *, runs_engine: bool = True) -> None:
    """Check the fields of vLLM's arguments, and this process's environment."""
    packages = refused.PACKAGES | (refused.ENGINE_PACKAGES if runs_engine else {})
    every = {**os.environ, **given}
    every |= {path: chosen(given, path) for path in refused.SWITCHES if "." in path}
    for name in NESTED:
        inner = getattr(given.get(name), "__dict__", given.get(name))
        if isinstance(inner, dict):
            every |= {key: value for key, value in inner.items() if value}
    launched_outside = every.get("distributed_executor_backend") == "external_launcher"
    if runs_engine and launched_outside and "RANK" not in every:
        raise ConfigError("The external_launcher executor needs RANK. Start it with torchrun.")
    for name, value in every.items():
        word = str(value).lower()
        if name in refused.SWITCHES and is_on(value):
            choice, reason = "", refused.SWITCHES[name]
        elif name in refused.SIZES and word.isdecimal() and int(word) > 1:
            choice, reason = " above 1", refused.SIZES[name]
        elif word in refused.VALUES.get(name, ()):
            choice, reason = f" {word}", refused.VALUES[name][word]
        elif (package := packages.get((name, word))) and not find_spec(package):
            raise ConfigError(f"{spelt(name)} {word} needs the package {package}. Install it.")
        else:
            continue
        raise ConfigError(f"{spelt(name)}{choice} cannot work with AFD: {reason}.")


def _refuse_misspelt(arguments: Sequence[str]) -> None:
    """vLLM takes abbreviations and its plugins' flags, so only a near miss is refused."""
    known = [*map(spelt, _names()), *SETTING_FLAGS, "--attention", "--ffn"]
    for argument in arguments:
        flag = re.split("[=.]", argument)[0].replace("_", "-")
        stem = re.sub("^--(no-)?(enable-|disable-)?", "", flag)
        if flag.startswith("--") and not any(f"-{stem}" in other for other in known):
            for nearest in difflib.get_close_matches(flag, known, n=1, cutoff=0.85):
                raise ConfigError(f"There is no flag {flag} (did you mean {nearest}?).")


def refuse_flags(arguments: Sequence[str], *, runs_engine: bool = True) -> None:
    """Check the flags that are meant for `vllm serve`, before any rank starts."""
    fields = fields_of(arguments)
    if is_tested():
        _refuse_misspelt(arguments)
        if (dtype := fields.get("dtype", "auto")) not in passed.DTYPES:
            raise ConfigError(f"There is no --dtype {dtype}. Use {', '.join(passed.DTYPES)}.")
    refuse_choices(fields, runs_engine=runs_engine)
    if runs_engine and chosen(fields, "grpc"):
        raise ConfigError("afd serve needs HTTP, which --grpc replaces. Use `vllm serve` for it.")
