"""A model's JSON files, and what its config.json says about its experts."""

import json
import re
from pathlib import Path
from typing import Any

from afdserve.errors import ConfigError

Json = dict[str, Any]
EXPERT_COUNTS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")
WIDTHS = ("hidden_size", "d_model", "n_embd")
NUMBER_KEY = re.compile(r"(num|n)_\w+|\w+_(size|dim|embeddings|eps|theta|multiplier|factor)")


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise ConfigError(
            f"Cannot read {path}: it is not JSON ({error}). Mend it, or download it again."
        ) from None
    if not isinstance(content, dict):
        raise ConfigError(f"Cannot read {path}: it is not a JSON object. Download it again.")
    return content


def check_json(path: Path) -> None:
    """Refuse what `read_json` forgives and vLLM does not. It would ignore some such files."""
    read_json(path)
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    if encoding != "utf-8":
        fault = "starts with a byte-order mark" if encoding == "utf-8-sig" else f"is in {encoding}"
        raise ConfigError(f"{path} {fault}, which vLLM cannot read. Save it as plain UTF-8.")


def flattened(config: Json) -> Json:
    """With the language model's keys at the top, where a multimodal model nests them."""
    inner = config.get("text_config")
    return {**config, **inner} if isinstance(inner, dict) else config


def read_model_config(path: Path) -> Json:
    return flattened(read_json(path))


def check_numbers(config: Json, path: Path) -> None:
    for key, value in config.items():
        is_quoted = isinstance(value, str) and re.fullmatch(r"\s*-?\d[\d.e-]*\s*", value)
        if is_quoted and NUMBER_KEY.fullmatch(key):
            raise ConfigError(
                f'{key} is the text "{value}" in {path}, and vLLM needs a number. Drop the quotes.'
            )
        if isinstance(value, float) and key in (*EXPERT_COUNTS, *WIDTHS):
            raise ConfigError(f"{key} is {value} in {path}. Write it without a decimal point.")


def has_experts(config: Json) -> bool:
    """Going by the names of its keys, at any depth."""
    return any(
        has_experts(value) if isinstance(value, dict) else "expert" in key and bool(value)
        for key, value in config.items()
    )


def is_dense(config: Json) -> bool:
    """False where it leaves its sizes to transformers' defaults, or gives each layer its own."""
    says_all = any(key in config for key in WIDTHS) and "block_configs" not in config
    return says_all and not has_experts(config)


def expert_count(config: Json) -> int | None:
    counts = [config[key] for key in EXPERT_COUNTS if type(config.get(key)) is int]
    return max(counts, default=0) or None


def most_expert_layers(config: Json) -> int | None:
    layers, dense = config.get("num_hidden_layers"), config.get("first_k_dense_replace")
    return layers - (dense if isinstance(dense, int) else 0) if isinstance(layers, int) else None


def longest_context(config: Json) -> int | None:
    """None where RoPE is scaled, which each kind of scaling counts in its own way."""
    for rope in filter(None, (config.get("rope_scaling"), config.get("rope_parameters"))):
        if not isinstance(rope, dict) or rope.get("rope_type") != "default":
            return None
    lengths = config.get("max_position_embeddings"), config.get("model_max_length")
    return max((length for length in lengths if isinstance(length, int)), default=None)
