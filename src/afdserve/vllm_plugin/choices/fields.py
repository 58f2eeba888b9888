"""vLLM's arguments by the names of their fields, from a command line or from vLLM itself."""

import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from afdserve.errors import ConfigError

Fields = Mapping[str, Any]
SHORT_FLAGS = {
    "cc": "compilation_config",
    "dcp": "decode_context_parallel_size",
    "dpb": "data_parallel_backend",
    "pcp": "prefill_context_parallel_size",
    "pp": "pipeline_parallel_size",
    "q": "quantization",
    "sc": "speculative_config",
}
NESTED = ("kernel_config", "additional_config")
"""Their keys are further spellings of choices."""
OFF = ("", "0", "0.0", "false", "none", "auto", "{}")


def spelt(name: str) -> str:
    field, dot, keys = name.partition(".")
    return name if name.isupper() else f"--{field.replace('_', '-')}{dot}{keys}"


def is_on(value: object) -> bool:
    return str(value).lower() not in OFF


def chosen(given: Fields, path: str) -> Any:
    """The value at a dotted path, through dictionaries and objects. None if it is absent or off."""
    value: Any = given
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else getattr(value, key, None)
    return value if is_on(value) else None


def _is_flag(word: str) -> bool:
    return re.match("--?[a-zA-Z]", word) is not None


def _value(name: str, word: str) -> Any:
    try:
        return json.loads(word)
    except ValueError:
        if name in NESTED:
            raise ConfigError(f"{spelt(name)} must be JSON, and is {word!r}.") from None
        return word


def _full_name(flag: str, names: Collection[str]) -> str:
    name = flag.replace("-", "_")
    longer = [other for other in names if other.startswith(name)]
    return longer[0] if len(longer) == 1 else name


def read_fields(arguments: Sequence[str], names: Collection[str]) -> dict[str, Any]:
    """As vLLM reads them, but without its defaults. `names` are those that may be abbreviated."""
    whole: dict[str, Any] = {}
    dotted: dict[str, Any] = {}
    for at, argument in enumerate(arguments):
        if not _is_flag(argument):
            continue
        flag, equals, word = argument.lstrip("-").partition("=")
        following = itertools.takewhile(lambda x: not _is_flag(x), arguments[at + 1 :])
        words = [word] if equals else list(following) or ["true"]
        first, *keys = flag.split(".")
        name = _full_name(first, names) if argument[1] == "-" else SHORT_FLAGS.get(first, first)
        if keys:
            inner = dotted
            for key in (name, *keys[:-1]):
                if not isinstance(inner.get(key), dict):
                    inner[key] = {}
                inner = inner[key]
            inner[keys[-1]] = _value("", words[0])
        elif name not in names and name.startswith(("no_", "disable_")):
            whole[re.sub("^no_", "", re.sub("^disable_", "enable_", name))] = False
        else:
            whole[name] = _value(name, words[0]) if len(words) == 1 else words
    return whole | dotted
