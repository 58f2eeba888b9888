"""A shard's experts in nameless shared memory, which a CPU rank computes from and GPUs fetch from.

It lasts as long as any process holds it, so it outlives the FFN rank that loaded it.
"""

import math
import mmap
from collections.abc import Iterator
from typing import Any

import torch

from afdserve.backends.base import Backend
from afdserve.backends.cpu import host
from afdserve.backends.memory import HostRegion
from afdserve.errors import ProtocolError
from afdserve.experts.manifest import Manifest, StoredLayer, StoredTensor
from afdserve.experts.reference import ExpertWeights

NAME = "afd-experts"


def _stored(layers: list[ExpertWeights]) -> Manifest:
    size, stored = 0, []
    for layer in layers:
        tensors: dict[Any, StoredTensor] = {}
        for name, tensor in layer.tensors().items():
            dtype: Any = str(tensor.dtype).removeprefix("torch.")
            tensors[name] = StoredTensor(size, dtype, tuple(tensor.shape))
            size += tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
        stored.append(StoredLayer(tensors, layer.activation, layer.weight_on_input))
    return Manifest(size, tuple(stored))


class HostCopy:
    def __init__(self, manifest: Manifest, descriptor: int | None = None) -> None:
        """Zeroed memory for `manifest`, or the copy that another process holds."""
        self.manifest, self.region = manifest, HostRegion(manifest.size, descriptor, NAME)

    @classmethod
    def taking(cls, layers: list[ExpertWeights]) -> "HostCopy":
        """Moves unquantised layers here and empties the list, so only one is ever held twice."""
        copy = cls(_stored(layers))
        for target in copy.layers():
            for name, tensor in layers.pop(0).tensors().items():
                getattr(target, name).copy_(tensor)
        return copy

    def layers(self, backend: Backend | None = None) -> list[ExpertWeights]:
        """As the host addresses them, or `backend`, for which that pins them."""
        data = (backend or host()).view(self.region)
        return [
            ExpertWeights(
                **dict(self._tensors(data, layer)),
                activation=layer.activation,
                weight_on_input=layer.weight_on_input,
            )
            for layer in self.manifest.layers
        ]

    @staticmethod
    def _tensors(data: torch.Tensor, layer: StoredLayer) -> Iterator[tuple[str, Any]]:
        for name, stored in layer.tensors.items():
            dtype = getattr(torch, stored.dtype)
            end = stored.offset + math.prod(stored.shape) * dtype.itemsize
            if end > len(data) or stored.offset % mmap.PAGESIZE:
                raise ProtocolError(f"the experts' {name} does not lie within their memory")
            yield name, data[stored.offset : end].view(dtype).view(stored.shape)
