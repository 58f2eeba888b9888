"""NVIDIA GPUs. The driver's bindings are imported on first use, which loads CUDA."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from afdserve.backends.base import Backend, Work
from afdserve.backends.memory import HostRegion, Region

HOPPER = (9, 0)
EXCLUSIVE_PROCESS = 3
ORDERED_FOR_OWNER = 100


class CudaBackend(Backend):
    name, group_name = "gpu", "NCCL"
    graphs = True

    def __init__(self, device: torch.device) -> None:
        from afdserve.backends.cuda import driver

        super().__init__(device)
        self._driver = driver

    @property
    def uuid(self) -> str:
        return str(torch.cuda.get_device_properties(self.device).uuid)

    @property
    def is_exclusive(self) -> bool:
        return self._driver.attribute("COMPUTE_MODE", self.device) == EXCLUSIVE_PROCESS

    @property
    def orders_rdma_writes(self) -> bool:
        ordering = self._driver.attribute("GPU_DIRECT_RDMA_WRITES_ORDERING", self.device)
        return ordering >= ORDERED_FOR_OWNER

    def allocate(self, size: int) -> Region:
        return self._driver.DeviceRegion(size, self.device)

    def open_device_region(self, size: int, descriptor: int) -> Region:
        return self._driver.DeviceRegion(size, self.device, descriptor)

    def view(self, region: Region) -> torch.Tensor:
        if isinstance(region, HostRegion):
            return self._driver.pinned(region, self.device)
        return region.data

    def is_near(self, address: int) -> bool:
        return self._driver.lies_on(address, self.device)

    def capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def stream_binder(self) -> Work:
        stream = torch.cuda.current_stream()

        def bind() -> None:
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(stream)

        return bind

    def own_stream(self) -> torch.cuda.Stream:
        """torch deals out 32 in turn, also to NCCL, whose waits for a peer would hold this one."""
        return torch.cuda.ExternalStream(self._driver.create_stream(self.device), self.device)

    def side_stream(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        stream = torch.cuda.Stream(self.device, priority=-1)

        @contextlib.contextmanager
        def on_stream() -> Iterator[None]:
            with stream:
                yield
            stream.synchronize()

        return on_stream

    def replayable(self, work: Work) -> Work:
        work()
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            work()
            graph.capture_end()
        graph.replay()
        return graph.replay

    def mark_time(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, start: torch.cuda.Event, stop: torch.cuda.Event) -> float:
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3

    def wait_for_value(self, address: int, value: int, size: int = 4, count: int = 1) -> None:
        self._driver.wait_for_value(address, value, size, count)

    @property
    def early_launch(self) -> dict[str, Any]:
        return dict.fromkeys(super().early_launch, self.capability == HOPPER)

    @functools.cached_property
    def capability(self) -> tuple[int, int]:
        return torch.cuda.get_device_capability(self.device)

    @property
    def quantises_rows(self) -> bool:
        """That kernel runs on Hopper, and other cards may approximate its division otherwise."""
        return self.capability == HOPPER

    @functools.cached_property
    def multiprocessors(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).multi_processor_count)

    def process_group(
        self, store: dist.Store, rank: int, own_host: str, timeout: datetime.timedelta
    ) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = timeout
        return nccl(store, rank, 2, options)


BACKEND = CudaBackend
