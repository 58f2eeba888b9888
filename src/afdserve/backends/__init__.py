"""What differs by device: memory, streams, signals, kernels' launch, and process groups.

`devices` and `hardware` find and describe this host's devices without importing torch.
"""

import functools
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from afdserve.backends.base import Backend


@functools.cache
def backend_of(device: "torch.device") -> "Backend":
    """The one back end of `device`, from the module that is named after its type."""
    backend: Backend = importlib.import_module(f"{__name__}.{device.type}").BACKEND(device)
    return backend
