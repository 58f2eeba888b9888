"""The gate's environment variables. README.md describes each."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

from afdserve.backends.devices import find_accelerators
from afdserve.config import parse_devices
from afdserve.errors import ConfigError

ROOT = Path(__file__).resolve().parents[2]
BACKENDS = ("cpu", "gpu", "npu")
SIZES = ("full", "mini", "wide")
GSM8K_LIMIT = 7
GSM8K_THRESHOLD = 0.27


class SetupError(ConfigError):
    """Everything that is wrong with a run's set-up, each with its fix."""

    def __init__(self, problems):
        super().__init__("\n".join(problems))
        self.problems = problems


@dataclass(frozen=True)
class Settings:
    backend: str
    size: str = "full"
    devices: tuple = ()
    attention_devices: tuple = ()
    ffn_devices: tuple = ()
    baseline_devices: tuple = ()
    model: str | None = None
    gsm8k_limit: int | str = GSM8K_LIMIT
    gsm8k_threshold: float = GSM8K_THRESHOLD
    gsm8k_dir: Path | None = None
    timeout_s: float | None = None


def _choice(*names):
    def parse(text):
        if text.lower() not in names:
            raise ValueError
        return text.lower()

    return parse, f"one of {', '.join(names)}"


def _number(kind, least, most=math.inf):
    def parse(text):
        if not least <= kind(text) <= most or math.isinf(kind(text)):
            raise ValueError
        return kind(text)

    return parse


def _limit(text):
    return "all" if text.lower() == "all" else _number(int, 1)(text)


_DEVICES = parse_devices, "a list such as 0,1,2 (a repeated index shares a card), or cpu"
# variable: (field, parser, what it takes)
_FIELDS = {
    "AFD_E2E_BACKEND": ("backend", *_choice(*BACKENDS)),
    "AFD_E2E_SIZE": ("size", *_choice(*SIZES)),
    "AFD_E2E_DEVICES": ("devices", *_DEVICES),
    "AFD_E2E_ATTENTION_DEVICES": ("attention_devices", *_DEVICES),
    "AFD_E2E_FFN_DEVICES": ("ffn_devices", *_DEVICES),
    "AFD_E2E_BASELINE_DEVICES": ("baseline_devices", *_DEVICES),
    "AFD_E2E_TIMEOUT_S": ("timeout_s", _number(float, 1, 1e6), "from 1 to 1000000 seconds"),
    "AFD_GSM8K_LIMIT": ("gsm8k_limit", _limit, "a number of samples, or all"),
    "AFD_GSM8K_THRESHOLD": ("gsm8k_threshold", _number(float, 0, 1), "a number from 0 to 1"),
    "AFD_GSM8K_DIR": ("gsm8k_dir", lambda text: Path(text).expanduser().resolve(), "a folder"),
}
MODEL_VARIABLES = {backend: f"AFD_{backend.upper()}_E2E_MODEL" for backend in BACKENDS}
VARIABLES = (*_FIELDS, *MODEL_VARIABLES.values(), "AFD_E2E_RESULTS", "HF_ENDPOINT")


def read_settings(environment=os.environ):
    """The settings and their problems. An empty or wrong variable leaves its default in place."""
    values, problems = {}, []
    for variable, (name, parse, takes) in _FIELDS.items():
        if text := environment.get(variable, "").strip():
            try:
                values[name] = parse(text)
            except ValueError:
                problems.append(f"{variable} cannot be {text!r}. It takes {takes}.")
    backend = values.pop("backend", None) or find_accelerators().backend
    model = os.path.expanduser(environment.get(MODEL_VARIABLES[backend], "").strip())
    return Settings(backend, model=model or None, **values), problems


def results_folder(environment=os.environ):
    """Scenarios that share this folder are one run, and share checkpoints and baselines."""
    if given := environment.get("AFD_E2E_RESULTS", "").strip():
        return Path(given).expanduser().resolve()
    return ROOT / "e2e-results" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
