"""The contract of a back end. Its defaults suit a device that the host drives and waits for."""

import contextlib
import datetime
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from afdserve.backends.memory import HostRegion, Region
from afdserve.errors import AfdError

Work = Callable[[], object]


class Backend(ABC):
    """One device. Get it from `backend_of`. No method waits for the device unless it says so."""

    name: ClassVar[str]
    """As users and profiles write it: `cpu`, `gpu` or `npu`."""
    graphs: ClassVar[bool] = False
    """Whether the exchange can run inside captured graphs, as Triton kernels and stream waits."""
    sync_wait_ms: ClassVar[float] = 2.0
    """The default bound on holding a batch: a few times one layer's attention."""
    piece_rows: ClassVar[int] = 128
    """How many rows for each expert take little longer to compute than its weights take to read."""
    group_name: ClassVar[str]
    """Of the library behind `process_group`."""
    polls_transfers: ClassVar[bool] = True
    """Whether a group's transfer can be asked if it is complete, and the group be aborted."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def uuid(self) -> str:
        """Tells whether two processes share an accelerator. Empty where that is not known."""
        return ""

    @property
    def is_exclusive(self) -> bool:
        """Whether only one process at a time can use the device."""
        return False

    # Memory.

    @property
    def orders_rdma_writes(self) -> bool:
        """Whether a kernel that is already queued sees all of an RDMA write that has ended."""
        return True

    def allocate(self, size: int) -> Region:
        """Memory that another process can map, as near to the device as such memory can be."""
        return HostRegion(size)

    def open_device_region(self, size: int, descriptor: int) -> Region:
        """Map device memory that a peer allocated."""
        raise AfdError(f"the lane is in GPU memory, which a rank on {self.device} cannot map")

    def view(self, region: Region) -> torch.Tensor:
        """The region's bytes as the device's kernels address them, valid until it is closed."""
        return region.data

    def is_near(self, address: int) -> bool:
        """Whether kernels can afford to read `address` many times, rather than copy it first."""
        return True

    # Streams.

    def synchronize(self) -> None:
        """Wait for all work on the device."""
        torch.get_device_module(self.device).synchronize()

    def capturing(self) -> bool:
        """Whether this thread's work is being recorded into a graph that may hold the exchange."""
        return False

    def stream_binder(self) -> Work:
        """A call that gives another thread this thread's device and stream."""
        return lambda: None

    def own_stream(self) -> Any:
        """One that nothing else in the process is given. It lasts as long as the process."""
        return torch.get_device_module(self.device).Stream()

    def side_stream(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """Makes contexts whose work waits for no other, and is complete when they are left."""
        return contextlib.nullcontext

    def replayable(self, work: Work) -> Work:
        """`work`, run once to warm it up, in the form in which repeating it costs least."""
        work()
        return work

    def mark_time(self) -> Any:
        """The moment at which the device reaches this point of its work."""
        return time.perf_counter()

    def seconds_between(self, start: Any, stop: Any) -> float:
        """Of two marks. Waits for the later one."""
        return float(stop - start)

    # Signals and kernels.

    def wait_for_value(self, address: int, value: int, size: int = 4, count: int = 1) -> None:
        """With `graphs`: hold the stream, running no kernel, until each of `count` words in a row
        has been `value`. A word has 4 or 8 bytes."""
        raise NotImplementedError(f"{self.device} has no stream that can wait")

    @property
    def early_launch(self) -> dict[str, Any]:
        """Launch arguments for a Triton kernel that calls `after_previous(EARLY)`."""
        return {"EARLY": False, "launch_pdl": False}

    @property
    def capability(self) -> tuple[int, int] | None:
        """CUDA's compute capability."""
        return None

    @property
    def quantises_rows(self) -> bool:
        """Whether dispatch here can round rows to FP8 just as an FFN rank's kernel does."""
        return False

    @property
    def multiprocessors(self) -> int:
        """How many of a Triton kernel's programs run side by side."""
        return 1

    def widen_fp8(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """E4M3 `values` [rows, n] times float32 `scales` [rows, 1], as float32."""
        # Every value reads its scale, which may lie in host memory.
        return values.float().mul_(scales.clone())

    # Process groups.

    @abstractmethod
    def process_group(
        self, store: dist.Store, rank: int, own_host: str, timeout: datetime.timedelta
    ) -> Any:
        """A group of two ranks, apart from the default one, with `send`, `recv` and `abort`.

        Both ranks call it at the same time, and it may wait for the other.
        """

    # Benchmarks.

    def describe(self) -> tuple[str, int]:
        """The device's name, and its memory in bytes."""
        properties = torch.get_device_module(self.device).get_device_properties(self.device)
        return properties.name, properties.total_memory
