"""Builds the kernel for one shape of layer. NVRTC comes with torch, so no nvcc is needed."""

import functools
from importlib import resources
from typing import NamedTuple

import torch
from cuda.bindings import nvrtc

from afdserve.errors import AfdError
from afdserve.experts.cuda.batch import COUNT_STRIDE, FIELDS, ROW_AT
from afdserve.experts.cuda.tiles import LARGE_TILE

PARTS = ("shared", "draw", "load", "multiply", "write", "kernel")
LINES, STEP, THREADS, SHARED_BYTES = 256, 128, 384, 227 << 10
"""An item's lines of weights, a stage's bytes of each, and a block's threads and shared memory."""
CLUSTER = 2
PICKS = LARGE_TILE // CLUSTER
"""A block's share of a tile. More would not fit in the registers, in FP8."""
ROW_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


class Sizes(NamedTuple):
    experts: int
    hidden: int
    width: int
    top_k: int
    capacity: int
    fp8: bool


def _mma(picks: int, operands: str) -> str:
    """The instruction names each register of its sum, which no C++ template can write."""
    count = picks // 2
    shape, plain = ("k32", "") if operands == "e4m3" else ("k16", ", 0, 0")
    return (
        f"template <> __device__ __forceinline__ void mma<{picks}>"
        "(float *sum, unsigned long long left, unsigned long long right, int add) {"
        f'asm volatile("{{.reg .pred p; setp.ne.b32 p, %{count + 2}, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{picks}{shape}.f32.{operands}.{operands} "
        f"{{{', '.join(f'%{at}' for at in range(count))}}}, %{count}, %{count + 1}, "
        f'p, 1, 1{plain};}}" : '
        + ", ".join(f'"+f"(sum[{at}])' for at in range(count))
        + ' : "l"(left), "l"(right), "r"(add));}'
    )


def _source(sizes: Sizes, dtype: torch.dtype) -> str:
    constants = sizes._asdict() | {
        "count_stride": COUNT_STRIDE.value, "fields": FIELDS.value, "row_at": ROW_AT.value,
        "lines": LINES, "step": STEP, "threads": THREADS, "shared_bytes": SHARED_BYTES,
        "cluster": CLUSTER, "picks": PICKS,
    }  # fmt: skip
    operands, folder = "e4m3" if sizes.fp8 else ROW_TYPES[dtype], resources.files(__package__)
    lines = [
        *(f"constexpr int {name.upper()} = {size:d};" for name, size in constants.items()),
        f'#define ROW_TYPE "{ROW_TYPES[dtype]}"',
        "template <int> __device__ void mma(float *, unsigned long long, unsigned long long, int);",
        *(_mma(picks, operands) for picks in range(16, PICKS + 1, 16)),
        *(f'#line 1 "{part}.cu"\n{(folder / f"{part}.cu").read_text()}' for part in PARTS),
    ]
    return "\n".join(lines)


@functools.cache
def build(sizes: Sizes, dtype: torch.dtype) -> tuple[bytes, str]:
    """The machine code for rows of `dtype`, and the compiler's report. It needs no GPU."""
    _, program = nvrtc.nvrtcCreateProgram(_source(sizes, dtype).encode(), b"large", 0, [], [])
    options = [b"-arch=sm_90a", b"-std=c++17", b"--ptxas-options=-v"]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        report = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, report)
        if status:
            raise AfdError(
                f"NVRTC could not build the experts' kernel ({status.name}). Check that torch and "
                f"cuda-bindings are for the same CUDA, 12 or later. It said: {report.decode()}"
            )
        code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(code), report.decode()
