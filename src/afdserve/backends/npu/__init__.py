"""Ascend NPUs. Their memory cannot be shared between processes, so rows travel over HCCL."""

import datetime
from typing import Any

import torch.distributed as dist

from afdserve.backends.base import Backend


class NpuBackend(Backend):
    name, group_name = "npu", "HCCL"

    def process_group(
        self, store: dist.Store, rank: int, own_host: str, timeout: datetime.timedelta
    ) -> Any:
        from afdserve.backends.npu.hccl import hccl_group

        return hccl_group(store, rank, self.device, timeout)


BACKEND = NpuBackend
