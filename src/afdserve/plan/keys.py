"""Checked access to a config.json, which remembers the keys that nobody asked for."""

import re
from typing import Any, NoReturn

from afdserve.errors import ConfigError

MAX_COUNT = 1 << 31
IMPLIED: dict[str, dict[str, Any]] = {
    "qwen3_next": {"attn_output_gate": True, "full_attention_interval": 4},
    "qwen3_5_moe_text": {"attn_output_gate": True},
    "llama4_text": {"n_shared_experts": 1, "no_rope_layer_interval": 4},
    "afmoe": {"attn_output_gate": True},
    "mimo_v2_flash": {"sliding_kv_multiple": 2},
    "deepseek_v4": {"expert_dtype": "fp4"},
}
"""What an architecture's code has, and its config.json need not say."""
SIZES = re.compile(r"expert|moe|layer|head|attn|attention|window|mamba|ssm|conv|kv|rank|dim|size")
NO_SIZES = re.compile(r"norm|bias|dropout|rope|rotary|scal|router|loss|_act|nextn|mtp|vision|^_")


def refuse(what: str) -> NoReturn:
    raise ConfigError(f"The planner has no model of {what}, so it cannot size this model.")


class Keys:
    def __init__(self, config: dict[str, Any]) -> None:
        self.model_type = str(config.get("model_type"))
        self._config = IMPLIED.get(self.model_type, {}) | config
        self._asked: set[str] = set()

    def raw(self, *names: str) -> Any:
        """The first of these that is set, or None."""
        self._asked.update(names)
        return next((self._config[x] for x in names if self._config.get(x) is not None), None)

    def __call__(self, *names: str, default: int | None = None) -> int:
        """The first of these counts that is set. Without a default, one must be."""
        self._asked.update(names)
        for name in names:
            value = self._config.get(name)
            if value is None or (value == 0 and default is not None):
                continue
            if type(value) is not int or not 0 < value < MAX_COUNT:
                raise ConfigError(f"{name} is {value!r} in config.json. It must be a count.")
            return value
        if default is None:
            raise ConfigError(f"config.json has no {names[0]}, which the planner needs. Add it.")
        return default

    def each_layer(self, name: str, layers: int) -> list[Any]:
        """Empty if it is not set. Entries past the last layer are for MTP layers."""
        value = self.raw(name) or []
        if not isinstance(value, list | str) or 0 < len(value) < layers:
            raise ConfigError(f"{name} in config.json must have an entry for each of the layers.")
        return list(value[:layers])

    def unread(self) -> list[str]:
        """Those that are set and sound like sizes."""
        left = (key for key, value in self._config.items() if value and key not in self._asked)
        return [key for key in left if SIZES.search(key) and not NO_SIZES.search(key)]
