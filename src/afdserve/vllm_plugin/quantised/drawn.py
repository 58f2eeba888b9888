"""Random experts in a checkpoint's format, for the load formats that read no files."""

import functools
import zlib
from pathlib import Path

import torch

from afdserve.exchange.control.fingerprint import FileTensor
from afdserve.experts.quantised import MIDDLE, Quantised
from afdserve.vllm_plugin.quantised.matrices import Matrices
from afdserve.vllm_plugin.quantised.scheme import MXFP4_GROUP, NVFP4_GROUP, Scheme

OFFSETS = 1 << 16
GAIN = 0.3
FP4_SPREAD = 2.9
"""Of the sixteen E2M1 numbers."""


@functools.lru_cache(2)
def _pool(kind: str, size: int) -> torch.Tensor:
    """Each matrix is a stretch of these codes, so that loading costs only the copy."""
    draw = torch.Generator().manual_seed(0)
    if "fp4" in kind:
        return torch.randint(16, (size + OFFSETS,), generator=draw, dtype=torch.uint8)
    normal = torch.randn(size + OFFSETS, generator=draw, dtype=torch.float32)
    if kind == "fp8":
        return normal.to(torch.float8_e4m3fn).view(torch.uint8)
    return (normal + MIDDLE).round().clamp(0, 15).byte()


class Drawn(Matrices):
    """One matrix, which depends only on its name."""

    def __init__(self, name: str, shape: tuple[int, ...], scheme: Scheme) -> None:
        self.main = FileTensor(Path("no file"), name, "U8", list(shape), 0, 0)
        self.shape, self._scheme, self.bits = shape, scheme, 8 if scheme.kind == "fp8" else 4

    def quantised(self, index: int) -> Quantised:
        (rows, columns), kind = self.shape, self._scheme.kind
        start = zlib.crc32(self.main.name.encode()) % OFFSETS
        codes = _pool(kind, rows * columns)[start : start + rows * columns].view(rows, columns)
        fixed = {"mxfp4": (1, MXFP4_GROUP), "nvfp4": (1, NVFP4_GROUP)}
        block = fixed.get(kind) or next(iter(self._scheme.blocks), (1, columns))
        counts = -(-rows // block[0]), -(-columns // block[1])
        scale = GAIN * columns**-0.5 / (FP4_SPREAD if kind in fixed else 1)
        scales = torch.full(counts, scale, dtype=torch.bfloat16)
        if kind == "mxfp4":
            return Quantised(kind, codes, scales.to(torch.float8_e8m0fnu).view(torch.uint8), block)
        if kind == "nvfp4":
            ones = torch.ones(counts).to(torch.float8_e4m3fn).view(torch.uint8)
            return Quantised(kind, codes, ones, block, factor=scale)
        has_zeros = self._scheme.method == "awq"
        zeros = torch.full(counts, MIDDLE, dtype=torch.uint8) if has_zeros else None
        return Quantised(kind, codes, scales, block, zeros)
