"""The host's own cores and memory."""

import datetime
import platform
from typing import Any

import psutil
import torch
import torch.distributed as dist

from afdserve.backends import backend_of
from afdserve.backends.base import Backend


class CpuBackend(Backend):
    name, group_name = "cpu", "Gloo"
    sync_wait_ms = 20.0
    piece_rows = 32
    polls_transfers = False

    def widen_fp8(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        # torch converts one value at a time. Moved into a float16's sign, exponent and mantissa,
        # the same bits are worth 1/256 of the value. A row with a NaN has such a scale too.
        bits = values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
        return bits.view(torch.float16).float().mul_(scales * 256)

    def process_group(
        self, store: dist.Store, rank: int, own_host: str, timeout: datetime.timedelta
    ) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._threads = timeout, 1
        options._devices = [gloo.create_device(hostname=own_host)]
        return gloo(store, rank, 2, options)

    def describe(self) -> tuple[str, int]:
        name = f"{torch.get_num_threads()} {platform.machine()} CPU threads"
        return name, psutil.virtual_memory().total


BACKEND = CpuBackend


def host() -> Backend:
    return backend_of(torch.device("cpu"))
