"""Questions to NVML about the visible GPUs. They need neither torch nor a CUDA context."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pynvml

from afdserve.backends.devices import listed_devices

COMPUTE_MODES = {
    pynvml.NVML_COMPUTEMODE_DEFAULT: "default",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive-process",
}


@contextlib.contextmanager
def cards(*indices: int) -> Iterator[list[Any]]:
    """NVML's handles. It knows nothing of CUDA_VISIBLE_DEVICES."""
    listed = listed_devices("gpu")
    pynvml.nvmlInit()
    try:
        yield [
            pynvml.nvmlDeviceGetHandleByIndex(int(name))
            if name.isdecimal()
            else pynvml.nvmlDeviceGetHandleByUUID(name)
            for name in (listed[index] if listed else str(index) for index in indices)
        ]
    finally:
        pynvml.nvmlShutdown()


def compute_mode(index: int) -> str | None:
    """None where NVML does not say, as for a part of a card."""
    with contextlib.suppress(pynvml.NVMLError), cards(index) as (card,):
        return COMPUTE_MODES.get(pynvml.nvmlDeviceGetComputeMode(card))
    return None


def may_write_to_peer(writer: int, owner: int) -> bool:
    """By the driver's account. Ranks try it for themselves."""
    with contextlib.suppress(pynvml.NVMLError), cards(writer, owner) as pair:
        status = pynvml.nvmlDeviceGetP2PStatus(*pair, pynvml.NVML_P2P_CAPS_INDEX_WRITE)
        return bool(status == pynvml.NVML_P2P_STATUS_OK)
    return False
