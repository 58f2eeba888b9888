"""Which of a checkpoint's files vLLM will load, and whether they are whole."""

import fnmatch
import os
import re
import zipfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError, safe_open

from afdserve.errors import ConfigError
from afdserve.launch.model_config import read_json

INDEX, MISTRAL_INDEX = "model.safetensors.index.json", "consolidated.safetensors.index.json"
MISTRAL, SAFETENSORS = "consolidated*.safetensors", "*.safetensors"
INDEXES = {MISTRAL: MISTRAL_INDEX, SAFETENSORS: INDEX}
PATTERNS = {
    "auto": (MISTRAL, SAFETENSORS, "*.bin", "*.pt"),
    "hf": (SAFETENSORS, "*.bin", "*.pt"),
    "mistral": (MISTRAL,),
    "safetensors": (SAFETENSORS,),
    "fastsafetensors": (SAFETENSORS,),
    "instanttensor": (SAFETENSORS,),
    "runai_streamer": (SAFETENSORS,),
}
"""By load format, in vLLM's order. The other formats read no files, or files of their own."""
LFS_POINTER = b"version https://git-lfs"
AGAIN = "Delete it, and download it again."


def weight_names(model: str, folder: Path, names: Collection[str], load_format: str) -> list[str]:
    """`names` are the model's files. Those that an index lists need not be among them."""
    has_bins = "*.bin" in PATTERNS[load_format] and fnmatch.filter(names, "pytorch_model*.bin")
    for pattern in PATTERNS[load_format]:
        found = fnmatch.filter([name for name in names if "/" not in name], pattern)
        if (index := INDEXES.get(pattern)) in names and (
            found or (pattern == SAFETENSORS and not has_bins)
        ):
            return _listed(folder / str(index))
        if found:
            _check_series(model, found)
            return sorted(found)
    raise ConfigError(
        f"{model} has no weights ({' or '.join(PATTERNS[load_format])}). Download all its files."
    )


def weight_files(folder: Path) -> list[Path]:
    """Those in transformers' format. Empty unless all of them are there."""
    try:
        names = weight_names(str(folder), folder, os.listdir(folder), "hf")
    except (OSError, ConfigError):
        return []
    files = [folder / name for name in names]
    return files if all(file.is_file() for file in files) else []


def _listed(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or {type(name) for name in files.values()} != {str}:
        raise ConfigError(f"{index} has no weight_map that lists files. {AGAIN}")
    return sorted(set(files.values()))


def _check_series(model: str, names: list[str]) -> None:
    for name in names:
        if (part := re.search(r"-\d+-of-(\d+)\.", name)) and len(names) < int(part[1]):
            raise ConfigError(
                f"{model} has {len(names)} of its {int(part[1])} weight files, such as {name}. "
                "Download the others."
            )


def _fault(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
        if start == LFS_POINTER:
            return "is a Git LFS pointer, and holds no weights. Run `git lfs pull`."
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy"):  # It compares the header with the file's length.
                pass
        elif start.startswith(b"PK") and not zipfile.is_zipfile(path):
            return f"is cut short. {AGAIN}"
    except FileNotFoundError:
        return "is missing. Download it again."
    except OSError as error:
        return f"cannot be read: {error.strerror or error}. Check its permissions."
    except SafetensorError as error:
        return f"is cut short or damaged at {path.stat().st_size} bytes ({error}). {AGAIN}"
    return None


def check_weight_files(paths: Collection[Path]) -> None:
    with ThreadPoolExecutor(16) as pool:
        for path, fault in zip(paths, pool.map(_fault, paths), strict=True):
            if fault:
                raise ConfigError(f"{path} {fault}")
