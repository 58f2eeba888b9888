"""vLLM's flags and variables, each in one class. Neither vLLM nor torch is imported here.

A choice goes by the name of its field, such as `load_format`, or by that of its variable.
"""

import difflib
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from afdserve.errors import ConfigError
from afdserve.logs import log
from afdserve.vllm_plugin.choices import passed, refused
from afdserve.vllm_plugin.command_lines import SETTING_FLAGS
from afdserve.vllm_plugin.compat import is_tested

SHORT_FLAGS = {
    "pp": "pipeline_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "dcp": "decode_context_parallel_size",
    "dpb": "data_parallel_backend",
}
NESTED = ("kernel_config", "additional_config")
"""Their keys are further spellings of choices."""
OFF = ("", "0", "0.0", "false", "none", "auto", "{}")


def classified() -> list[str]:
    """Every choice that has a class, as `name` or `name=value`."""
    texts = *passed.WORKS.values(), passed.UNTRIED, *passed.NO_CONCERN.values()
    values = [f"{name}={value}" for name, each in refused.VALUES.items() for value in each]
    return [*" ".join(texts).split(), *refused.SWITCHES, *refused.SIZES, *values, *refused.WARNINGS]


def for_ffn_rank(given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of vLLM's arguments with which an FFN rank builds and loads its experts."""
    fields = {name: given[name] for name in passed.DECIDE_EXPERTS.split() if name in given}
    if fields["moe_backend"] == "auto":
        fields["moe_backend"] = given["kernel_config"].moe_backend
    if fields["load_format"] in passed.STRAIGHT_TO_GPU:
        fields["load_format"] = "safetensors"
    return fields


def _spelt(name: str) -> str:
    return name if name.isupper() else "--" + name.replace("_", "-")


@functools.cache
def _warn(choice: str) -> None:
    name, _, value = choice.partition("=")
    log.warning("With %s, %s.", f"{_spelt(name)} {value}".strip(), refused.WARNINGS[choice])


def warn_of_choices(given: Mapping[str, Any]) -> None:
    for name, value in {**os.environ, **given}.items():
        for choice in {name, f"{name}={value}"} & refused.WARNINGS.keys():
            if str(value).lower() not in OFF:
                _warn(choice)


def refuse_choices(given: Mapping[str, Any], *, runs_engine: bool = True) -> None:
    """Check the fields of vLLM's arguments, and this process's environment."""
    packages = refused.PACKAGES | (refused.ENGINE_PACKAGES if runs_engine else {})
    chosen = {**os.environ, **given}
    for name in NESTED:
        inner = getattr(given.get(name), "__dict__", given.get(name))
        if isinstance(inner, dict):
            chosen |= {key: value for key, value in inner.items() if value}
    launched_outside = chosen.get("distributed_executor_backend") == "external_launcher"
    if runs_engine and launched_outside and "RANK" not in chosen:
        raise ConfigError("The external_launcher executor needs RANK. Start it with torchrun.")
    for name, value in chosen.items():
        word = str(value).lower()
        if name in refused.SWITCHES and word not in OFF:
            choice, reason = "", refused.SWITCHES[name]
        elif name in refused.SIZES and word.isdecimal() and int(word) > 1:
            choice, reason = " above 1", refused.SIZES[name]
        elif word in refused.VALUES.get(name, ()):
            choice, reason = f" {word}", refused.VALUES[name][word]
        elif (package := packages.get((name, word))) and not find_spec(package):
            raise ConfigError(f"{_spelt(name)} {word} needs the package {package}. Install it.")
        else:
            continue
        raise ConfigError(f"{_spelt(name)}{choice} cannot work with AFD: {reason}.")


def _fields(arguments: Sequence[str]) -> dict[str, Any]:
    """The flags of a command line, as far as `refuse_choices` reads them. The last one wins."""
    fields: dict[str, Any] = {}
    for argument, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        if not argument.startswith("-"):
            continue
        flag, equals, value = argument.lstrip("-").partition("=")
        name, _, key = flag.replace("-", "_").partition(".")
        value = value if equals else "true" if following.startswith("-") else following
        if key and name in NESTED:
            fields[key] = value
        elif name in NESTED:
            try:
                fields[name] = json.loads(value)
            except ValueError:
                raise ConfigError(f"{_spelt(name)} must be JSON, and is {value!r}.") from None
        elif name.startswith(("no_", "disable_")):
            fields[name.removeprefix("no_").replace("disable_", "enable_", 1)] = "false"
        else:
            fields[SHORT_FLAGS.get(name, name)] = value
    return fields


def _refuse_misspelt(arguments: Sequence[str]) -> None:
    """vLLM takes abbreviations and its plugins' flags, so only a near miss is refused."""
    names = {choice.partition("=")[0] for choice in classified() if not choice.isupper()}
    known = [*map(_spelt, names), *SETTING_FLAGS, "--attention", "--ffn"]
    for argument in arguments:
        flag = re.split("[=.]", argument)[0].replace("_", "-")
        stem = re.sub("^--(no-)?(enable-|disable-)?", "", flag)
        if flag.startswith("--") and not any(f"-{stem}" in other for other in known):
            for nearest in difflib.get_close_matches(flag, known, n=1, cutoff=0.85):
                raise ConfigError(f"There is no flag {flag} (did you mean {nearest}?).")


def refuse_flags(arguments: Sequence[str], *, runs_engine: bool = True) -> None:
    """Check the flags that are meant for `vllm serve`, before any rank starts."""
    if is_tested():
        _refuse_misspelt(arguments)
    fields = _fields(arguments)
    refuse_choices(fields, runs_engine=runs_engine)
    if runs_engine and fields.get("grpc") == "true":
        raise ConfigError("afd serve needs HTTP, which --grpc replaces. Use `vllm serve` for it.")
