"""Matrix products on the CPU: our C kernel for a few rows a matrix, torch for many."""

import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from afdserve.logs import log

SOURCE = Path(__file__).with_name("grouped_matmul.c")
FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
FEW_ROWS = 72
"""Up to this many rows for each matrix, reading the weights costs more than the arithmetic."""


@functools.cache
def _cpu_features() -> frozenset[str]:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith(("flags", "Features")):
            return frozenset(line.partition(":")[2].split())
    return frozenset()


def has_fast_bfloat16() -> bool:
    return bool(_cpu_features() & {"amx_bf16", "avx512_bf16", "bf16"})


def _build() -> Path:
    key = repr((SOURCE.read_text(), FLAGS, platform.machine(), sorted(_cpu_features())))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "afdserve"
    library = folder / f"grouped_matmul-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch) / library.name
            command = [*os.environ.get("CC", "cc").split(), *FLAGS, str(SOURCE), "-o", str(built)]
            subprocess.run(command, check=True, capture_output=True, timeout=120)
            built.replace(library)
    return library


@functools.cache
def kernel() -> Any:
    """The compiled kernel, built for this CPU on first use; None if it cannot be."""
    try:
        function = ctypes.CDLL(str(_build())).grouped_matmul
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("The CPU kernel was not built (%s), so decoding is slower. Install gcc.", error)
        return None
    function.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_int64] * 5
    function.restype = None
    return function


def suits_kernel(weight: torch.Tensor) -> bool:
    n, k = weight.shape[-2:]
    shaped = n % 4 == 0 and k % 16 == 0 and weight.is_contiguous()
    return shaped and weight.dtype in (torch.float32, torch.bfloat16) and kernel() is not None


def narrowed(weight: torch.Tensor) -> torch.Tensor:
    """`weight` in bfloat16 if that loses nothing, as when a bfloat16 checkpoint runs in float32."""
    if weight.dtype == torch.float32 and suits_kernel(weight):
        narrow = weight.bfloat16()
        if all(map(torch.equal, (part.float() for part in narrow.chunk(64)), weight.chunk(64))):
            return narrow
    return weight


def grouped_matmul(
    x: torch.Tensor, weight: torch.Tensor, experts: np.ndarray, starts: np.ndarray
) -> torch.Tensor:
    """Rows `starts[g]` to `starts[g + 1]` of `x` [rows, k] times `weight[experts[g]].T`.

    `weight` is [experts, n, k], and the arrays are int64. The result has `x`'s dtype.
    """
    groups, (n, k) = len(experts), weight.shape[1:]
    few = 4 if x.dtype == torch.bfloat16 and has_fast_bfloat16() else FEW_ROWS
    if len(x) <= few * groups and suits_kernel(weight):
        wide = x.float().contiguous()
        y = wide.new_empty(len(x), n)
        kernel()(
            wide.data_ptr(), weight.data_ptr(), y.data_ptr(), experts.ctypes.data,
            starts.ctypes.data, groups, n, k, weight.dtype == torch.bfloat16,
            torch.get_num_threads(),
        )  # fmt: skip
        return y.to(x.dtype)
    y = x.new_empty(len(x), n)
    for expert, start, stop in zip(experts, starts[:-1], starts[1:], strict=True):
        torch.mm(x[start:stop], weight[expert].to(x.dtype).T, out=y[start:stop])
    return y
