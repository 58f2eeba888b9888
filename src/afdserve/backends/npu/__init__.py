"""Ascend NPUs. Their memory cannot be shared between processes, so rows travel over HCCL."""

import datetime
from typing import Any

import torch.distributed as dist

from afdserve.backends.base import Backend, Work


class NpuBackend(Backend):
    name, group_name = "npu", "HCCL"

    def stream_binder(self) -> Work:
        import torch_npu

        stream = torch_npu.npu.current_stream(self.device)

        def bind() -> None:
            torch_npu.npu.set_device(self.device)
            torch_npu.npu.set_stream(stream)

        return bind

    def process_group(
        self, store: dist.Store, rank: int, own_host: str, timeout: datetime.timedelta
    ) -> Any:
        from afdserve.backends.npu.hccl import hccl_group

        return hccl_group(store, rank, self.device, timeout)


BACKEND = NpuBackend
