"""Packed matrices as the C kernel takes them, and the arithmetic that suits them."""

import ctypes
import math

import torch

from afdserve.config.switches import is_on
from afdserve.experts.cpu import matmul
from afdserve.experts.cpu.matmul import PANEL, Format, Formats, Kernel, scratch
from afdserve.experts.packing import PackedMatrices, Packing, padded

EXACT = "AFD_EXACT_ACTIVATIONS"
"""If this variable is 1, rows are never rounded to integers."""
LONGEST_PIECE = 128
CODES = {"fp8": 0, "int4": 1, "mxfp4": 2, "nvfp4": 2}
SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16, "mxfp4", "nvfp4")
"""Both as in packing.c."""


class Described(ctypes.Structure):
    _fields_ = [
        *[(name, ctypes.c_void_p) for name in Packing.PARTS],
        *[
            (name, ctypes.c_int64)
            for name in ("codes", "scale_type", "scale_lanes", "factor_lanes")
        ],
        *[
            (name, ctypes.c_int64)
            for name in ("rows", "columns", "group", "groups", "piece", "stride")
        ],
    ]

    @classmethod
    def of(cls, packing: Packing) -> "Described":
        """Valid while the packing's tensors live."""
        layout, scales, factors = packing.layout, packing.scales, packing.factors
        parts = [getattr(packing, name) for name in Packing.PARTS]
        groups, lanes = scales.shape[2:]
        piece = math.gcd(layout.group, LONGEST_PIECE) if groups > 1 else LONGEST_PIECE
        # An odd number of cache lines, so that rows do not compete for the cache's sets.
        lines = -(-(4 * padded(layout.columns) + 8 * -(-padded(layout.columns) // piece)) // 64) | 1
        return cls(
            *[None if part is None else part.data_ptr() for part in parts], CODES[layout.kind],
            SCALE_TYPES.index(layout.kind if "fp4" in layout.kind else scales.dtype), lanes,
            0 if factors is None else factors.shape[-1], layout.rows, layout.columns, layout.group,
            groups, piece, 64 * lines,
        )  # fmt: skip


def arithmetic(kernel: Kernel, dtype: torch.dtype, *packings: Packing) -> Formats:
    """The fastest that keep `dtype`'s precision."""
    exact = is_on(EXACT)
    rounds = dtype != torch.float32 and not exact
    nibbles = all(packing.layout.kind != "fp8" for packing in packings)
    integers = rounds and nibbles and Format.INTEGERS in kernel.formats
    few = Format.INTEGERS if integers else Format.FLOATS
    return (
        few,
        Format.PANELS if dtype == torch.bfloat16 and Format.PANELS in kernel.formats else few,
    )


def linear(x: torch.Tensor, matrices: PackedMatrices) -> torch.Tensor:
    """`x` [..., columns] times the transpose of the first matrix, in `x`'s dtype."""
    codes, packing = matrices
    layout, kernel = packing.layout, matmul.kernel()
    if not kernel:
        return (x.float() @ packing.dequantise(codes[0], 0).T).to(x.dtype)
    described = Described.of(packing)
    values = x.float().contiguous().view(math.prod(x.shape[:-1]), layout.columns)
    y = values.new_empty(len(values), padded(layout.rows))
    kernel.packed_linear(
        ctypes.addressof(described), codes.data_ptr(), values.data_ptr(),
        scratch.reserve((len(values) + PANEL) * described.stride // 4), y.data_ptr(), len(values),
        *arithmetic(kernel, x.dtype, packing), torch.get_num_threads(),
    )  # fmt: skip
    return y[:, : layout.rows].to(x.dtype).contiguous().view(*x.shape[:-1], layout.rows)
