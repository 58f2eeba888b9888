"""Matrix products on the CPU: our C kernel for a few rows a matrix, torch for many."""

import ctypes
import enum
import functools
import math
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from afdserve.backends.compiler import NATIVE, BuildError, cpu_features, load
from afdserve.experts import numa
from afdserve.logs import log

SOURCE = Path(__file__).with_name("layer.c")
"""It includes the other C files beside it."""
FLAGS = ("-O3", NATIVE, "-ffp-contract=fast", "-fopenmp", "-D_GNU_SOURCE")
PANEL = 16
FEW_ROWS = 72
"""Up to this many rows for each matrix, reading the weights costs more than the arithmetic."""


class Format(enum.IntEnum):
    """How the kernel multiplies; grouped_matmul.c describes each."""

    FLOATS = 0
    WIDENED = 1
    PAIRS = 2
    PANELS = 3
    INTEGERS = 4


Formats = tuple[Format, Format]
"""For an expert with few rows and for one with many. They differ only for packed weights."""


class _Scratch(threading.local):
    """Kept between calls and shared by all layers, because fresh pages are slow to touch."""

    size = address = 0

    def reserve(self, size: int) -> int:
        if size > self.size:
            self._floats = torch.empty(size, dtype=torch.float32, device="cpu")
            self.size, self.address = size, self._floats.data_ptr()
        return self.address


scratch = _Scratch()


def has_fast_bfloat16() -> bool:
    return bool(cpu_features() & {"amx_bf16", "avx512_bf16", "bf16"})


def _load() -> ctypes.CDLL:
    return load(SOURCE, FLAGS)


class Kernel:
    def __init__(self, library: ctypes.CDLL) -> None:
        pointer, number = ctypes.c_void_p, ctypes.c_int64

        def function(name: str, pointers: int, numbers: int) -> Callable[..., None]:
            return ctypes.CFUNCTYPE(None, *[pointer] * pointers, *[number] * numbers)(
                (name, library)
            )

        self.grouped_matmul = function("grouped_matmul", 5, 5)
        self.expert_layer = function("expert_layer", 7, 7)
        self.packed_linear = function("packed_linear", 5, 4)
        node_of = {core: node for node, cores in enumerate(numa.nodes()) for core in cores}
        table = bytes(node_of.get(core, 0) for core in range(max(node_of) + 1))
        function("set_nodes", 1, 2)(table, len(table), len(numa.nodes()))
        self.formats = {each for each in Format if library.can_multiply(number(each))}


@functools.cache
def kernel() -> Kernel | None:
    """The compiled kernel, built for this CPU on first use; None if it cannot be."""
    try:
        return Kernel(_load())
    except BuildError as cause:
        log.warning("The CPU kernel was not built (%s), so decoding is slower. Install gcc.", cause)
        return None


def float_format(weight: torch.Tensor) -> Format:
    return Format.WIDENED if weight.dtype == torch.bfloat16 else Format.FLOATS


def few_rows(dtype: torch.dtype) -> float:
    """Up to how many rows for each matrix the kernel's float32 arithmetic is faster than torch."""
    if dtype != torch.bfloat16:
        return FEW_ROWS
    if has_fast_bfloat16():
        return 4
    return FEW_ROWS if "avx512f" in cpu_features() else math.inf  # torch then has no fast product.


def suits_kernel(weight: torch.Tensor) -> bool:
    n, k = weight.shape[-2:]
    shaped = n % 4 == 0 and k % 16 == 0 and weight.is_contiguous()
    return shaped and weight.dtype in (torch.float32, torch.bfloat16) and kernel() is not None


def fits_bfloat16(weight: torch.Tensor) -> bool:
    """Whether bfloat16 holds every value exactly."""
    parts = [] if weight.dtype == torch.bfloat16 else weight.chunk(64)
    return all(part.bfloat16().to(part.dtype).equal(part) for part in parts)


def narrowed(weight: torch.Tensor) -> torch.Tensor:
    """`weight` in bfloat16 if that loses nothing, as when a bfloat16 checkpoint runs in float32."""
    if weight.dtype == torch.float32 and suits_kernel(weight) and fits_bfloat16(weight):
        return weight.bfloat16()
    return weight


def grouped_matmul(
    x: torch.Tensor, weight: torch.Tensor, experts: np.ndarray, starts: np.ndarray
) -> torch.Tensor:
    """Rows `starts[g]` to `starts[g + 1]` of `x` [rows, k] times `weight[experts[g]].T`.

    `weight` is [experts, n, k], and the arrays are int64. The result has `x`'s dtype.
    """
    groups, (n, k) = len(experts), weight.shape[1:]
    if len(x) <= few_rows(x.dtype) * groups and suits_kernel(weight) and (built := kernel()):
        wide = x.float().contiguous()
        y = wide.new_empty(len(x), n)
        built.grouped_matmul(
            wide.data_ptr(), weight.data_ptr(), y.data_ptr(), experts.ctypes.data,
            starts.ctypes.data, groups, n, k, float_format(weight), torch.get_num_threads(),
        )  # fmt: skip
        return y.to(x.dtype)
    y = x.new_empty(len(x), n)
    for expert, start, stop in zip(experts, starts[:-1], starts[1:], strict=True):
        torch.mm(x[start:stop], weight[expert].to(x.dtype).T, out=y[start:stop])
    return y
