"""What this host has: versions and devices, found without importing torch or vLLM."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil

from afdserve import __version__
from afdserve.backends.devices import Accelerators
from afdserve.backends.limits import memory_quota
from afdserve.config import CPU, Device

UNKNOWN = "unknown"


class Hardware(NamedTuple):
    name: str
    free_bytes: int | None
    total_bytes: int | None = None
    """Only of a GPU."""


def installed(*distributions: str) -> str | None:
    """The version of the first of these that is installed."""
    for name in distributions:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def _search(paths: Sequence[Path], pattern: str) -> str:
    for path in paths:
        if path.is_file() and (
            found := re.search(pattern, path.read_text("latin-1"), re.MULTILINE)
        ):
            return found[1]
    return UNKNOWN


def versions(backend: str) -> dict[str, str]:
    found = {"afdserve": __version__, "Python": platform.python_version()}
    for name in ("vLLM", "torch", "transformers"):
        found[name] = installed(name) or "not installed"
    if backend == "gpu":
        torch = find_spec("torch")
        built = [Path(torch.origin).with_name("version.py")] if torch and torch.origin else []
        found["CUDA"] = _search(built, r"^cuda\b.*= *'(.+)'")
        found["NCCL"] = installed("nvidia-nccl-cu13", "nvidia-nccl-cu12") or UNKNOWN
    if backend == "npu":
        toolkit = Path(
            os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest")
        )
        found["vllm-ascend"] = installed("vllm-ascend") or "not installed"
        found["CANN"] = _search(sorted(toolkit.glob("*/ascend_*_install.info")), r"^version=(.+)")
        found["CAM operators"] = "not used"
    return found


def _gpu(index: int) -> Hardware:
    import pynvml

    from afdserve.backends.nvml import cards

    try:
        with cards(index) as (card,):
            memory = pynvml.nvmlDeviceGetMemoryInfo(card)
            return Hardware(str(pynvml.nvmlDeviceGetName(card)), memory.free, memory.total)
    except pynvml.NVMLError:
        return Hardware("NVIDIA GPU", None)


def _npu(index: int) -> Hardware:
    ask = (
        "import torch, torch_npu; "
        f"print(torch.npu.mem_get_info({index})[0], torch.npu.get_device_name({index}))"
    )
    try:
        answer = subprocess.check_output([sys.executable, "-c", ask], text=True, timeout=120)
        free, name = answer.splitlines()[-1].split(maxsplit=1)
        return Hardware(name, int(free))
    except (subprocess.SubprocessError, ValueError, IndexError):
        return Hardware("Ascend NPU", None)


def hardware(device: Device, found: Accelerators) -> Hardware:
    if device == CPU:
        name = _search([Path("/proc/cpuinfo")], r"^model name\s*: (.+)")
        name = platform.machine() if name == UNKNOWN else name
        free = min(psutil.virtual_memory().available, memory_quota())
        return Hardware(f"{name}, {os.cpu_count()} cores", free)
    if int(device) >= found.count:
        return Hardware("absent", None)
    return _gpu(int(device)) if found.backend == "gpu" else _npu(int(device))
