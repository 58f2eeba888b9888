"""The accelerators of this host, found without importing torch."""

import os
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil

from afdserve.backends.limits import usable_cores
from afdserve.config import CPU, Device
from afdserve.errors import ConfigError

VISIBLE_DEVICES = {"gpu": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
DEVICE_ORDER = "CUDA_DEVICE_ORDER"
DRIVER_NODE = Path("/dev/nvidiactl")
START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
FORCE_CPU = "AFD_FORCE_CPU"
"""Set in a rank's environment to run it on the CPU even where there is an accelerator."""
KEEP_DTYPE = "keep-dtype"
"""The value of FORCE_CPU for a rank whose peers are accelerators and dictate the dtype."""


class Accelerators(NamedTuple):
    backend: str
    """`gpu`, `npu`, or `cpu` when there are none."""
    count: int  # type: ignore[assignment]


def forced_cpu() -> str | None:
    """What FORCE_CPU says: `1`, KEEP_DTYPE, or None for no."""
    given = os.environ.get(FORCE_CPU, "")
    value = given.strip().lower()
    if value in ("", "0", "false", "no", "off"):
        return None
    if value in ("1", "true", "yes", "on"):
        return "1"
    if value == KEEP_DTYPE:
        return KEEP_DTYPE
    raise ConfigError(f"{FORCE_CPU} is {given!r}. Set it to 1, 0 or {KEEP_DTYPE}, or unset it.")


def _gpu_count() -> int:
    try:
        import pynvml
    except ImportError:
        return 0
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if not DRIVER_NODE.exists():
            return 0
        raise ConfigError(
            f"This host has an NVIDIA GPU ({DRIVER_NODE}), but NVML fails: {error}. Put the "
            "driver's own libraries on LD_LIBRARY_PATH (on GKE, /usr/local/nvidia/lib64), or set "
            f"{FORCE_CPU}=1 to do without the GPU."
        ) from None
    try:
        return int(pynvml.nvmlDeviceGetCount())
    finally:
        pynvml.nvmlShutdown()


def _npu_count() -> int:
    return len(list(Path("/dev").glob("davinci[0-9]*"))) if find_spec("torch_npu") else 0


def listed_devices(backend: str) -> list[str] | None:
    """The visible devices by their names on the host, or None if all are visible."""
    if (visible := os.environ.get(VISIBLE_DEVICES[backend])) is None:
        return None
    return [name for item in visible.split(",") if (name := item.strip()) not in ("", "-1")]


def find_accelerators() -> Accelerators:
    if forced_cpu():
        return Accelerators(CPU, 0)
    for backend, installed in (("gpu", _gpu_count), ("npu", _npu_count)):
        listed = listed_devices(backend)
        if listed != [] and (count := installed()):
            return Accelerators(backend, len(listed) if listed else count)
    return Accelerators(CPU, 0)


def bus_order() -> dict[str, str]:
    """CUDA counts the fastest card first, while NVML, and so vLLM's queries, go by the bus."""
    return {DEVICE_ORDER: os.environ.get(DEVICE_ORDER, "PCI_BUS_ID")}


def own_card_first(device: int, found: Accelerators) -> dict[str, str]:
    """What makes GPU `device` a process's first, by which vLLM chooses kernels.

    Its peers stay visible. This is empty where nothing need move.
    """
    if found.backend != "gpu" or device == 0:
        return {}
    cards = listed_devices("gpu") or list(map(str, range(found.count)))
    return {VISIBLE_DEVICES["gpu"]: ",".join([cards.pop(device), *cards])}


def accelerators_among(devices: Iterable[Device]) -> list[int]:
    return [int(device) for device in devices if device != CPU]


def check_devices(devices: Sequence[Device], found: Accelerators) -> None:
    for device in accelerators_among(devices):
        if device < found.count:
            continue
        if not found.count:
            raise ConfigError(f"Device {device} does not exist: there is no accelerator. Use cpu.")
        raise ConfigError(
            f"Device {device} does not exist: the visible {found.backend.upper()}s are "
            f"0 to {found.count - 1}. Repeat an index to share a device."
        )


def nccl_on_one_card(role: str) -> dict[str, str]:
    """NCCL takes two ranks on one card only if they seem to be on two hosts."""
    return {"NCCL_HOSTID": role, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def cpu_tuning() -> dict[str, str]:
    """Variables that torch reads as it is imported, less those that the user has set."""
    tuning = {"THP_MEM_ALLOC_ENABLE": "1"}
    if (usable := usable_cores()) < len(os.sched_getaffinity(0)):  # torch knows no quota.
        tuning["OMP_NUM_THREADS"] = str(min(usable, psutil.cpu_count(logical=False) or usable))
    if "OMP_WAIT_POLICY" not in os.environ:
        tuning["GOMP_SPINCOUNT"] = "10000"  # Ranks take turns, so an idle team must soon sleep.
    return {name: value for name, value in tuning.items() if name not in os.environ}


def _beside_an_engine(ranks: int) -> dict[str, str]:
    """An eighth of the cores is left to the engine and its API server, since one preempted thread
    holds up the whole team. The team stays awake between layers."""
    usable = usable_cores()
    cores = min(usable - max(usable // 8, 2), psutil.cpu_count(logical=False) or usable)
    tuning = {"OMP_NUM_THREADS": str(max(cores // ranks, 1))}
    if "OMP_WAIT_POLICY" not in os.environ:
        tuning["GOMP_SPINCOUNT"] = "100000"
    return {name: value for name, value in tuning.items() if name not in os.environ}


def cpu_environment(*, beside_accelerators: bool, ranks: int = 1) -> dict[str, str]:
    """What makes a new vLLM process use the CPU, whatever else the host has.

    `ranks` is how many such processes share the cores beside an accelerator.
    """
    environment = {
        FORCE_CPU: KEEP_DTYPE if beside_accelerators else "1",
        "CUDA_VISIBLE_DEVICES": "-1",
        # Or importing vLLM's quantisation starts two more interpreters, to build GPU kernels.
        "HUMMING_DISABLE_PARALLEL_BUILD": "1",
        # A forked engine need not import vLLM again, which is most of a small model's start-up.
        START_METHOD: os.environ.get(START_METHOD, "fork"),
        **cpu_tuning(),
        **(_beside_an_engine(ranks) if beside_accelerators else {}),
    }
    if find_spec("vllm_ascend"):  # It always claims the platform, and vLLM refuses two that do.
        environment["VLLM_PLUGINS"] = "afd"
    return environment
