"""Where the gate's model and GSM8K come from: local files, or the hub."""

import http.client
import json
import os
import urllib.error
import urllib.request
from pathlib import Path

from afdserve.errors import ConfigError
from afdserve.launch.weight_files import weight_files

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


def local_model(model: str) -> Path | None:
    """The folder that holds `model` whole: itself, or its snapshot in the Hugging Face cache."""
    from afdserve.launch.hub import HubModel

    folder = Path(model) if Path(model).is_dir() else HubModel(model, ()).cached()
    return folder if folder and weight_files(folder) else None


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
    from huggingface_hub import get_token

    return get_token()
