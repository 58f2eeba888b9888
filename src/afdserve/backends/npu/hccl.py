"""A two-rank HCCL group that stands apart from the process's own, for Ascend NPUs."""

import datetime
import os
import uuid

import torch
import torch.distributed as dist
import torch_npu
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

from afdserve.errors import ConfigError


class HcclGroup:
    """The three calls that a `Pair` makes."""

    def __init__(self, backend: ProcessGroupHCCL) -> None:
        self._backend = backend

    def send(self, tensors: list[torch.Tensor], peer: int, tag: int) -> dist.Work:
        return self._backend.send(tensors, peer, tag)

    def recv(self, tensors: list[torch.Tensor], peer: int, tag: int) -> dist.Work:
        return self._backend.recv(tensors, peer, tag)

    def abort(self) -> None:
        """The back end inherits an `abort` that does nothing."""
        # Its watchdog would end the process over a transfer that the lost peer never finishes.
        self._backend.clear_workmeta_list()
        self._backend.abort_hccl_comm("the peer left")


def hccl_group(
    store: dist.Store, rank: int, device: torch.device, timeout: datetime.timedelta
) -> HcclGroup:
    """`store` is this pair's alone. The communicator is made by the first transfer.

    HCCL_EXEC_TIMEOUT stays as it is: an idle rank has no receive posted, so nothing can expire.
    """
    if os.environ.get("RANK_TABLE_FILE"):
        raise ConfigError(
            "RANK_TABLE_FILE is set, so HCCL would look for this pair's ranks in that table. "
            "Unset it."
        )
    torch_npu.npu.set_device(device)
    # HCCL takes its buffers from the driver, which cannot reach what torch has cached.
    torch_npu.npu.empty_cache()
    options = ProcessGroupHCCL.Options()
    options._timeout = timeout
    # Listed ranks would be read as ranks of the process's own world.
    options.global_ranks_in_group = []
    # The first proposal wins, so both ranks have one name, and no other pair has it.
    options.group_id = store.compare_set("name", "", f"afd-{uuid.uuid4().hex}").decode()
    return HcclGroup(ProcessGroupHCCL(store, rank, 2, options))
