"""What can be known of a model before any rank starts, without torch or vLLM."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from afdserve.errors import ConfigError
from afdserve.launch.model_config import Json, check_json, check_numbers, flattened, read_json
from afdserve.launch.weight_files import INDEXES, PATTERNS, check_weight_files, weight_names
from afdserve.vllm_plugin.command_lines import flag_value, has_flag

if TYPE_CHECKING:
    from afdserve.launch.hub import HubModel

CONFIG, QUANT_CONFIG = "config.json", "hf_quant_config.json"
DESCRIPTIONS = (CONFIG, "params.json", QUANT_CONFIG, *INDEXES.values())
"""The small files that say what the weights are."""
OTHER_JSON = ("generation_config.json", "tokenizer_config.json", "tokenizer.json")


@dataclass(frozen=True)
class Checkpoint:
    """Whatever only vLLM can find out is left empty, as for a model in an object store."""

    model: str = ""
    folder: Path | None = None
    config: Json = field(default_factory=dict)
    """config.json as vLLM will see it, with the language model's keys at the top."""
    quant_config: Json | None = None
    weights: dict[str, int] = field(default_factory=dict)
    """The files that vLLM will load, each with its size or 0."""
    hub: "HubModel | None" = None
    is_gguf: bool = False

    @property
    def to_download(self) -> dict[str, int]:
        if self.hub is None or self.folder is None:
            return {}
        return {x: size for x, size in self.weights.items() if not (self.folder / x).exists()}

    def fetch(self) -> Path | None:
        """Download the weights that this host lacks, check them all, and return their folder."""
        if self.folder is not None:
            if self.hub and (files := self.to_download):
                self.hub.download(files, self.folder)
            check_weight_files([self.folder / name for name in self.weights])
        return self.folder


def _files_in(folder: Path) -> dict[str, int]:
    try:
        return {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    except OSError as error:
        raise ConfigError(f"Cannot read {folder}: {error.strerror}. Check its mode.") from None


def _names_another_source(model: str) -> bool:
    """As a URL does, or any name while vLLM is told to look it up elsewhere."""
    modelscope = os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")
    return "://" in model or modelscope or "VLLM_MODEL_REDIRECT_PATH" in os.environ


def read_checkpoint(model: str, flags: Sequence[str] = ()) -> Checkpoint:
    """`flags` are vLLM's. Of a model on the hub, this downloads only DESCRIPTIONS."""
    if os.path.isdir(model):
        return _describe(model, Path(model), _files_in(Path(model)), flags)
    if _names_another_source(model):
        return Checkpoint(model)
    if model.endswith(".gguf") or ":" in model:  # A hub name is followed by the kind of GGUF.
        return Checkpoint(model, is_gguf=True)
    if os.path.exists(model):
        raise ConfigError(f"{model} is a file. Give the folder that holds the model.")
    from afdserve.launch.hub import HubModel

    hub = HubModel(model, flags)
    try:
        files = hub.files()
    except ConfigError:
        if cached := hub.cached():
            return _describe(model, cached, _files_in(cached), flags)
        if has_flag(flags, "--download-dir") and HubModel(model, ()).cached():
            return Checkpoint(model)  # vLLM alone puts the config and the weights in two caches.
        raise
    small = [name for name in DESCRIPTIONS if name in files]
    return _describe(model, hub.download_quietly(small) if small else None, files, flags, hub)


def _describe(
    model: str,
    folder: Path | None,
    files: dict[str, int],
    flags: Sequence[str],
    hub: "HubModel | None" = None,
) -> Checkpoint:
    suffixes = {Path(name).suffix for name in files}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        return Checkpoint(model, is_gguf=True)
    elsewhere = has_flag(flags, "--hf-config-path")
    elsewhere |= flag_value(flags, "--config-format") not in (None, "auto", "hf")
    if not elsewhere and CONFIG not in files and "params.json" not in files:
        raise ConfigError(f"{model} has no config.json. Give the folder that holds the model.")
    if folder is None:
        return Checkpoint(model)
    for name in (*DESCRIPTIONS, *OTHER_JSON):
        if (folder / name).exists():
            check_json(folder / name)
    config = {} if elsewhere or CONFIG not in files else _overridden(folder / CONFIG, flags)
    quant_config = read_json(folder / QUANT_CONFIG) if QUANT_CONFIG in files else None
    load_format, names = (flag_value(flags, "--load-format") or "auto").lower(), []
    if load_format in PATTERNS and not has_flag(flags, "--ignore-patterns"):
        names = weight_names(model, folder, files, load_format)
    sizes = {**files, **_files_in(folder)}
    weights = {name: sizes.get(name, 0) for name in names}
    return Checkpoint(model, folder, config, quant_config, weights, hub)


def _overridden(path: Path, flags: Sequence[str]) -> Json:
    config = flattened(read_json(path))
    check_numbers(config, path)
    if any(flag.replace("_", "-").startswith("--hf-overrides.") for flag in flags):
        return {}
    try:
        return {**config, **flattened(json.loads(flag_value(flags, "--hf-overrides") or "{}"))}
    except (ValueError, AttributeError):
        raise ConfigError("--hf-overrides is not a JSON object. Check its quotes.") from None
