"""Launches the CUDA kernel for large batches, which kernel.cu describes."""

import ctypes
import functools
from typing import Any

import torch
from cuda.bindings import driver

from afdserve.backends import backend_of
from afdserve.backends.cuda.driver import CudaError, call
from afdserve.experts.cuda.batch import Batch
from afdserve.experts.cuda.fused_large.compiler import (
    CLUSTER,
    LINES,
    SHARED_BYTES,
    STEP,
    THREADS,
    Sizes,
    build,
)
from afdserve.experts.cuda.fused_rows import Rows, weight_scales
from afdserve.experts.reference import ExpertWeights

MAX_EXPERTS = 512
"""Their counts lie in what shared memory the stages leave."""
_libcuda = functools.cache(lambda: ctypes.CDLL("libcuda.so.1"))


def fits(layer: ExpertWeights) -> bool:
    count, size, width = layer.down.shape
    return count <= MAX_EXPERTS and size % LINES == 0 and 2 * width % LINES == 0


@functools.cache
def _function(sizes: Sizes, dtype: torch.dtype, device: torch.device) -> Any:
    """Each device needs its own."""
    module = call("cuModuleLoadData", build(sizes, dtype)[0])
    function = call("cuModuleGetFunction", module, b"large_experts")
    shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call("cuFuncSetAttribute", function, shared, SHARED_BYTES)
    return function


def _tensor_map(matrices: torch.Tensor) -> torch.Tensor:
    """A map must be aligned to 64 bytes, as a tensor is and the bindings' own object is not."""
    height, depth = matrices.view(torch.uint8).flatten(0, 1).shape
    described = torch.zeros(128, dtype=torch.uint8, device="cpu")
    longs, shorts = ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
    status = _libcuda().cuTensorMapEncodeTiled(
        ctypes.c_void_p(described.data_ptr()),
        int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8), 2,
        ctypes.c_void_p(matrices.data_ptr()), longs(depth, height), longs(depth),
        shorts(STEP, LINES // CLUSTER), shorts(1, 1),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )  # fmt: skip
    if status:
        raise CudaError(f"cuTensorMapEncodeTiled failed with {driver.CUresult(status).name}")
    return described


def multiply(
    batch: Batch, layer: ExpertWeights, x: Rows, active: Rows, parts: torch.Tensor
) -> None:
    """Write each routed pick's output to `parts`, by way of `active`.

    Rows of 16 bits are read where the batch's records point, and FP8 rows from `x`.
    """
    count, size, width = layer.down.shape
    scales = weight_scales(layer)
    sizes = Sizes(count, size, width, batch.top_k, batch.capacity, fp8=x[1] is not None)
    maps = [_tensor_map(part) for part in (layer.up, layer.down)]
    buffers = batch.counts, batch.picks, batch.records, batch.progress, *x, *active, parts, *scales
    addresses = (ctypes.c_uint64 * len(buffers))(
        *(0 if buffer is None else buffer.data_ptr() for buffer in buffers)
    )
    arguments = (ctypes.c_void_p * 3)(
        *(own.data_ptr() for own in maps), ctypes.addressof(addresses)
    )
    early = driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX = backend_of(batch.device).multiprocessors // CLUSTER * CLUSTER
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.sharedMemBytes = THREADS, SHARED_BYTES
    config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    config.attrs, config.numAttrs = [early], 1
    function = _function(sizes, batch.dtype, batch.device)
    call("cuLaunchKernelEx", config, function, ctypes.addressof(arguments), 0)
