"""Programmatic dependent launch: on Hopper, a kernel may start while the one before it runs.

Such a kernel calls `after_previous` before it touches what that one writes or reads. Until then
only older results are complete. Every program must call it, or a later kernel could overtake.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def early_launch(device: torch.device) -> dict[str, Any]:
    """Launch arguments for a kernel that calls `after_previous(EARLY)`."""
    return dict.fromkeys(("EARLY", "launch_pdl"), is_hopper(device))


@triton.jit
def after_previous(EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
