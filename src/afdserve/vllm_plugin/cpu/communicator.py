"""vLLM's CPU communicator, with the uneven collectives that data-parallel experts need.

Without AFD, data-parallel engines each hold a part of the experts. Every expert layer gathers the
tokens of all engines, and hands each the sum of the parts for its own.
"""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class PortableCommunicator(CpuCommunicator):
    def all_gatherv(
        self,
        input_: torch.Tensor | list[torch.Tensor],
        dim: int = 0,
        sizes: list[int] | None = None,
    ) -> torch.Tensor | list[torch.Tensor]:
        """The ranks' tensors, joined along `dim`, where they are `sizes` long."""
        if isinstance(input_, list):
            return [self._joined(tensor, dim, sizes) for tensor in input_]
        return self._joined(input_, dim, sizes)

    def _joined(self, own: torch.Tensor, dim: int, sizes: list[int] | None) -> torch.Tensor:
        """Gloo gathers only tensors of one size, so each is padded to the longest."""
        own = own.movedim(dim, 0)
        sizes = sizes or [len(own)] * self.world_size
        padded = own.new_zeros(max(sizes), *own.shape[1:])
        padded[: len(own)] = own
        parts = self.all_gather(padded, 0).chunk(self.world_size)
        joined = torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
        return joined.movedim(0, dim)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        """This rank's part of the sum over the ranks, which is cut along `dim` into `sizes`."""
        total = input_.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.device_group)
        parts = total.split(sizes or total.shape[dim] // self.world_size, dim)
        return parts[self.rank_in_group].contiguous()
