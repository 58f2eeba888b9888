"""The format in which a checkpoint stores each matrix, by its quantisation config."""

import fnmatch
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from afdserve.errors import ConfigError


class Format(NamedTuple):
    name: str
    bytes: float
    """For a parameter, with its share of the scales and zero points."""


UNQUANTISED = Format("", 2.0)
FP8, MXFP4, NVFP4 = Format("fp8", 1.0), Format("mxfp4", 17 / 32), Format("nvfp4", 9 / 16)
FLOATS = {x.name: x for x in (FP8, MXFP4, NVFP4)}
EXPERTS = "mlp.experts"
EVERYTHING = "*"
EXCLUSIONS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
NEVER_QUANTISED = re.compile(r"\.(gate|compressor|weights_proj)$")
NOT_COUNTED = re.compile(
    r"norm|embed|head|bias|vis(ion|ual)|audio|project|mtp|eh_proj|router|conv1d|indexers_proj"
    r"|gate\W*$|in_proj_[abz]|experts\.[1-9]|A_log|decoder"
)
"""Modules that the planner counts as 16-bit anyway, leaves out, or counts with another."""
SYNONYMS = {
    r"^[\w.*]*?\blayers\b": "model.layers",
    r"\b(block_sparse_moe|feed_forward|ffn|moe)\b": "mlp",
    r"\b(shared_expert|share_expert)\b": "shared_experts",
    r"(?<!\w)(attn|attention)\b": "self_attn",
    r"\bin_proj_qkv\b": "in_proj_qkvz",
    r"\bw2\b": "down_proj",
    r"\bw[13]\b": "up_proj",
}
Rules = Iterator[tuple[list[str], Format]]
"""Patterns of module names, and their format. A later rule overrides an earlier one."""


def _integers(bits: int, group: int | None, *, zeros: bool) -> Format:
    each_group = (2 + zeros * bits / 8) / group if group and group > 0 else 0
    return Format(f"int{bits}", bits / 8 + each_group)


def _modelopt(algorithm: str) -> Format:
    for name in ("nvfp4", "mxfp4", "fp8"):
        if name in algorithm.lower():
            return FLOATS[name]
    raise _unknown(algorithm)


def _compressed_tensors(weights: dict[str, Any]) -> Format:
    bits, group = weights["num_bits"], weights.get("group_size")
    if weights.get("type") != "float":
        return _integers(bits, group, zeros=not weights.get("symmetric", True))
    return FP8 if bits == 8 else NVFP4 if group == 16 else MXFP4


def _unknown(method: object) -> ConfigError:
    return ConfigError(
        "The planner knows 16-bit, FP8, MXFP4, NVFP4, AWQ, GPTQ and compressed-tensors weights, "
        f"not {method}. Plan with such a checkpoint's config.json."
    )


def _rules(config: dict[str, Any], expert_dtype: object) -> Rules:
    method = str(config.get("quant_method", "modelopt")).lower()
    if method in ("fp8", "fbgemm_fp8"):
        yield [EVERYTHING], FP8
        if expert_dtype == "fp4":
            yield [EXPERTS], MXFP4
    elif method == "mxfp4":
        yield [EXPERTS], MXFP4
    elif method in ("awq", "gptq", "auto-round"):
        yield [EVERYTHING], _integers(config["bits"], config.get("group_size"), zeros=True)
        for pattern, own in (config.get("dynamic") or {}).items():
            sizes = config | own
            packed = _integers(sizes["bits"], sizes.get("group_size"), zeros=True)
            regex = "re:" + re.sub(r"^[+-]:", "", pattern)
            yield [regex], UNQUANTISED if pattern.startswith("-:") else packed
    elif method == "compressed-tensors":
        for group in config["config_groups"].values():
            targets = [EVERYTHING if x == "Linear" else x for x in group["targets"]]
            yield targets, _compressed_tensors(group["weights"])
    elif method.startswith("modelopt") and config.get("quantized_layers"):
        for module, own in config["quantized_layers"].items():
            yield [module], _modelopt(own["quant_algo"])
    elif method.startswith("modelopt"):
        yield [EVERYTHING], _modelopt(config["quant_algo"])
    else:
        raise _unknown(method)
    for key in EXCLUSIONS:
        yield config.get(key) or [], UNQUANTISED


def _matching(pattern: str, names: Collection[str]) -> list[str]:
    """A plain pattern names a module at any depth, and everything in it."""
    for spelling, usual in SYNONYMS.items():
        pattern = re.sub(spelling, usual, pattern)
    if pattern.startswith("re:"):
        return list(filter(re.compile(pattern[3:]).match, names))
    if "*" in pattern:
        return fnmatch.filter(names, pattern) or fnmatch.filter(names, f"{pattern}.*")
    return [name for name in names if f".{pattern}." in f".{name}."]


def formats_of(
    config: Any, expert_dtype: object, names: Collection[str], layers: int
) -> tuple[dict[str, Format], list[str]]:
    """Each of the matrices' format, and notes on what could not be placed."""
    formats, unplaced = dict.fromkeys(names, UNQUANTISED), []
    if not config:
        return formats, []
    if not isinstance(config, dict):
        raise _unknown(config)
    try:
        config = config.get("quantization", config)
        for patterns, own in _rules(config, expert_dtype):
            for pattern in patterns:
                layer = re.search(r"layers\.(\d+)", pattern)
                if layer and (int(layer[1]) >= layers or NOT_COUNTED.search(pattern)):
                    continue
                formats |= dict.fromkeys(found := _matching(pattern, names), own)
                unplaced += [pattern] * (not found and not NOT_COUNTED.search(pattern))
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise ConfigError(
            f"The quantisation config cannot be read ({error!r}). Compare it with the checkpoint's."
        ) from None
    notes = []
    if unplaced:
        notes.append(
            f"The quantisation config names {len(unplaced)} modules that the planner cannot place, "
            f"such as {unplaced[0]}. Their sizes may be wrong."
        )
    if config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme"):
        notes.append(
            "The checkpoint asks for an FP8 cache. The plan has one only with --kv-cache-dtype fp8."
        )
    return formats | dict.fromkeys(filter(NEVER_QUANTISED.search, names), UNQUANTISED), notes
