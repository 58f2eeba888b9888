"""Copies a prefill's next experts by DMA on a side stream, while the current layer computes."""

import torch

from afdserve.attention.resident.state import copies_in
from afdserve.backends.cuda.driver import copy_from_host
from afdserve.experts.reference import ExpertWeights


class StagingStream:
    """For each layer, call `join`; queue the kernel that writes `copies`; call `mark_listed`;
    queue the layer's own fetch; call `mark_link_free`; queue its products; and call `start`.

    None of this can be captured in a graph.
    """

    def __init__(self, cached: ExpertWeights, experts: int) -> None:
        self._cached, self._device = cached, cached.up.device
        self.copies = torch.zeros(1 + experts, dtype=torch.int32, device="cpu").pin_memory()
        """Laid out like `CacheState.fetches`, in pinned host memory."""
        self._numbers = torch.arange(1, 1 + experts, dtype=torch.int32, device="cpu").pin_memory()
        self._stream = torch.cuda.Stream(self._device)
        self._listed, self._link_free = torch.cuda.Event(), torch.cuda.Event()
        self._copying = False

    def mark_listed(self) -> None:
        self._listed.record()

    def mark_link_free(self) -> None:
        self._link_free.record()

    def start(self, source: ExpertWeights, arrived: torch.Tensor) -> None:
        """Blocks the host until `copies` is written, while the device has the layer to work on.

        `arrived` (int32, on the device, no dimensions) counts the experts as they arrive.
        """
        # A packed expert is up to ten tensors, and crosses the link in some tens of µs.
        pairs = zip(self._cached.tensors().values(), source.tensors().values(), strict=True)
        parts = [(to.data_ptr(), x.data_ptr(), x.nbytes // len(x)) for to, x in pairs]
        stream, count = self._stream.cuda_stream, arrived.data_ptr()
        self._listed.synchronize()
        self._stream.wait_event(self._link_free)
        for position, (expert, slot) in enumerate(copies_in(self.copies)):
            for slots, experts, size in parts:
                copy_from_host(slots + slot * size, experts + expert * size, size, stream)
            copy_from_host(count, self._numbers.data_ptr() + 4 * position, 4, stream)
        self._copying = True

    def join(self) -> None:
        """Make the current stream wait for the copies, if any were started since the last call."""
        if self._copying:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
            self._copying = False
