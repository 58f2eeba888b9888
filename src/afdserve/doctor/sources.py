"""Where a model and GSM8K come from: local files, or the hub."""

import http.client
import json
import os
import re
import urllib.error
import urllib.request
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.command_lines import has_flag

DEFAULT_HUB = "https://huggingface.co"
HUB_TIMEOUT_S = 10.0
GSM8K = "openai/gsm8k"


def read_gsm8k(path: Path) -> list[dict[str, str]]:
    """The samples of a JSON Lines file. A byte-order mark, CRLF and blank lines change nothing."""
    fix = f"Point AFD_GSM8K_DIR at a folder with the train.jsonl and test.jsonl of {GSM8K}."
    try:
        # Not splitlines(), which also cuts at the Unicode separators inside some questions.
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8"
        raise ConfigError(f"Cannot read {path}: {reason}. {fix}") from None
    samples = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            whole = isinstance(row["question"], str) and "#### " in row["answer"]
        except (ValueError, KeyError, TypeError):
            whole = False
        if not whole:
            raise ConfigError(f"Line {number} of {path} is not a question with its answer. {fix}")
        samples.append({"question": row["question"], "answer": row["answer"]})
    return samples


def weight_files(folder: Path) -> list[Path]:
    """Empty unless all of them are there."""
    index = folder / "model.safetensors.index.json"
    try:
        files = [
            folder / name for name in set(json.loads(index.read_text())["weight_map"].values())
        ]
    except (OSError, ValueError, KeyError):
        if any(folder.glob("*-of-*.safetensors")):  # Shards, of a download that was cut short.
            return []
        files = list(folder.glob("*.safetensors")) or list(folder.glob("*.bin"))
    return files if all(file.is_file() for file in files) else []


def read_model_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
        return {**config, **(config.get("text_config") or {})}
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"Cannot read {path} ({error}). Give a model's config.json.") from None


def has_experts(config: dict[str, Any]) -> bool:
    """Going by the names of its keys, at any depth."""
    return any(
        has_experts(value) if isinstance(value, dict) else "expert" in key and bool(value)
        for key, value in config.items()
    )


def check_model_path(model: str, flags: Sequence[str]) -> None:
    """Refuse at once a path that vLLM would take many seconds to refuse."""
    folder = Path(model)
    if model.startswith(("/", "./", "../", "~")) and not folder.exists():
        raise ConfigError(f"{model} does not exist. Give a model's folder, or its name on the hub.")
    if not folder.is_dir() or has_flag(flags, "--hf-config-path", "--config-format"):
        return
    if (folder / "config.json").exists():
        read_model_config(folder / "config.json")
    elif not (folder / "params.json").exists():
        raise ConfigError(f"{model} has no config.json. Give the folder that holds the model.")


def local_model(model: str) -> Path | None:
    """The folder that holds `model` whole: itself, or its snapshot in the Hugging Face cache."""
    folder = Path(model)
    if not folder.is_dir() and is_hub_name(model) and find_spec("huggingface_hub"):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(model, "config.json"), str):
            folder = Path(cached).parent
    return folder if (folder / "config.json").is_file() and weight_files(folder) else None


def is_hub_name(model: str) -> bool:
    name = r"\w+([.-]\w+)*"
    return (
        re.fullmatch(f"({name}/)?{name}", model, re.ASCII) is not None and not Path(model).exists()
    )


class Hub:
    """The model hub at `HF_ENDPOINT`. Once it has failed to answer it is not asked again."""

    def __init__(self) -> None:
        self.url = (os.environ.get("HF_ENDPOINT") or DEFAULT_HUB).rstrip("/")
        self.offline = os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes")
        self.asked = False
        self.failure = "HF_HUB_OFFLINE is set" if self.offline else None

    def get(self, path: str) -> tuple[int, bytes]:
        """The status and body; the status is 0 if there was no answer."""
        self.asked = True
        if self.failure is not None:
            return 0, b""
        try:
            request = urllib.request.Request(f"{self.url}/{path}")
            if token := _hub_token():
                request.add_unredirected_header("Authorization", f"Bearer {token}")
            with urllib.request.urlopen(request, timeout=HUB_TIMEOUT_S) as response:
                return response.status, response.read(16 << 20)
        except urllib.error.HTTPError as error:
            error.close()
            return error.code, b""
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.failure = str(getattr(error, "reason", error))
            return 0, b""


def _hub_token() -> str | None:
    if not find_spec("huggingface_hub"):
        return None
    from huggingface_hub import get_token

    return get_token()
