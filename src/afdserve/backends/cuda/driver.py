"""The CUDA driver calls that torch does not offer."""

import os
from typing import Any

import torch
from cuda.bindings import driver

from afdserve.backends.memory import HostRegion, Region
from afdserve.errors import AfdError

_POSIX_FD = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


class CudaError(AfdError):
    pass


def call(name: str, *args: Any) -> Any:
    status, *results = getattr(driver, name)(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{name} failed with {status.name}")
    return results[0] if results else None


def _enter_context(device: torch.device) -> None:
    torch.cuda.set_device(device)
    torch.cuda.current_stream(device).query()


def _as_tensor(address: int, size: int, device: torch.device) -> torch.Tensor:
    # The public route, __cuda_array_interface__, would label the memory with its owner's device.
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


_pinned: dict[HostRegion, torch.Tensor] = {}
"""Keeps pinned regions mapped until they are closed. The driver remembers their addresses."""


def pinned(region: HostRegion, device: torch.device) -> torch.Tensor:
    """Let `device` read and write the region's bytes in place."""
    if region not in _pinned:
        _enter_context(device)
        start = region.data.data_ptr()
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        call("cuMemHostRegister", start, region.size, flags)
        address = call("cuMemHostGetDevicePointer", start, 0)
        _pinned[region] = _as_tensor(int(address), region.size, device)
        region.on_close.append(lambda: _unpin(region))
    return _pinned[region]


def _unpin(region: HostRegion) -> None:
    del _pinned[region]
    call("cuMemHostUnregister", region.data.data_ptr())


def lies_on(address: int, device: torch.device) -> bool:
    """Whether `address` is in `device`'s own memory, not the host's or another GPU's."""
    names = driver.CUpointer_attribute
    _, kind = driver.cuPointerGetAttribute(names.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
    _, index = driver.cuPointerGetAttribute(names.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    return bool(kind == driver.CUmemorytype.CU_MEMORYTYPE_DEVICE and index == device.index)


def attribute(name: str, device: torch.device) -> int:
    """One of CU_DEVICE_ATTRIBUTE_*. Asking makes no context."""
    call("cuInit", 0)
    which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", which, device.index))


def create_stream(device: torch.device) -> int:
    _enter_context(device)
    return int(call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def wait_for_value(address: int, value: int, size: int, count: int) -> None:
    """As `Backend.wait_for_value`. In a graph all the waits are one node."""
    kind = getattr(driver.CUstreamBatchMemOpType, f"CU_STREAM_MEM_OP_WAIT_VALUE_{8 * size}")
    waits = [driver.CUstreamBatchMemOpParams() for _ in range(count)]
    for at, wait in enumerate(each.waitValue for each in waits):
        wait.operation, wait.address, wait.value64 = kind, address + at * size, value
        wait.flags = int(driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ)
    call("cuStreamBatchMemOp", torch.cuda.current_stream().cuda_stream, count, waits, 0)


def copy_from_host(target: int, source: int, size: int, stream: int) -> None:
    """Queue a copy from pinned memory. Through torch's tensors that takes several times as long."""
    call("cuMemcpyHtoDAsync", target, source, size, stream)


class GraphLauncher:
    """Replays a graph that draws no random numbers, without torch's bookkeeping for those."""

    def __init__(self, graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
        self._graph = graph
        self._handle = driver.CUgraphExec(graph.raw_cuda_graph_exec())
        self._stream = driver.CUstream(stream.cuda_stream)
        call("cuGraphUpload", self._handle, self._stream)

    def __call__(self) -> None:
        call("cuGraphLaunch", self._handle, self._stream)


class DeviceRegion(Region):
    """GPU memory behind a file descriptor, which the driver frees after its last user.

    Classic CUDA IPC handles would not do: their memory becomes undefined when the exporter dies,
    and the importer is an FFN rank that serves everyone.
    """

    def __init__(self, size: int, device: torch.device, descriptor: int | None = None) -> None:
        _enter_context(device)
        wanted = driver.CUmemAllocationProp()
        wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        wanted.location.id = device.index
        wanted.requestedHandleTypes = _POSIX_FD
        if descriptor is None:
            rdma = attribute("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED", device)
            wanted.allocFlags.gpuDirectRDMACapable = rdma
            least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            size += -size % call("cuMemGetAllocationGranularity", wanted, least)
            handle = call("cuMemCreate", size, wanted, 0)
        else:
            handle = call("cuMemImportFromShareableHandle", descriptor, _POSIX_FD)
        self.size, self._context = size, call("cuCtxGetCurrent")
        try:
            self._map(handle, wanted.location)
            if descriptor is None:
                self.fd = int(call("cuMemExportToShareableHandle", handle, _POSIX_FD, 0))
            else:
                self.fd = os.dup(descriptor)
        finally:
            call("cuMemRelease", handle)
        self.data = _as_tensor(int(self._address), size, device)

    def _map(self, handle: Any, location: Any) -> None:
        self._address = call("cuMemAddressReserve", self.size, 0, 0, 0)
        access = driver.CUmemAccessDesc()
        access.location.type, access.location.id = location.type, location.id
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        try:
            call("cuMemMap", self._address, self.size, 0, handle, 0)
            call("cuMemSetAccess", self._address, self.size, [access], 1)
        except CudaError:
            self._unmap()
            raise

    def read(self, at: int, size: int) -> bytes:
        call("cuCtxSetCurrent", self._context)
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        before = call("cuThreadExchangeStreamCaptureMode", relaxed)
        stream = call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            copy = torch.empty(size, dtype=torch.uint8, device="cpu")
            call("cuMemcpyDtoHAsync", copy.data_ptr(), int(self._address) + at, size, stream)
            call("cuStreamSynchronize", stream)
        finally:
            driver.cuStreamDestroy(stream)
            driver.cuThreadExchangeStreamCaptureMode(before)
        return copy.numpy().tobytes()

    def _unmap(self) -> None:
        driver.cuMemUnmap(self._address, self.size)
        driver.cuMemAddressFree(self._address, self.size)

    def close(self) -> None:
        self._unmap()
        self.close_descriptor()
