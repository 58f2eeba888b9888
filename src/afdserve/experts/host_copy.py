"""A shard's experts in nameless shared memory, which a CPU rank computes from and GPUs fetch from.

It lasts as long as any process holds it, so it outlives the FFN rank that loaded it.
"""

import ctypes
import math
import mmap
from collections.abc import Iterator
from typing import Any

import torch

from afdserve.backends.base import Backend
from afdserve.backends.cpu import host
from afdserve.backends.memory import HostRegion
from afdserve.errors import ProtocolError
from afdserve.experts import numa
from afdserve.experts.formats import UNQUANTISED, Packed
from afdserve.experts.manifest import Manifest, StoredLayer, StoredTensor
from afdserve.experts.reference import FIELDS, ExpertWeights

NAME = "afd-experts"


def _in_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


def _mapped(size: int, descriptor: int | None = None) -> HostRegion:
    """In huge pages where Linux grants them, unless one would span several nodes' shares."""
    region = HostRegion(size, descriptor, NAME)
    advice = mmap.MADV_HUGEPAGE if len(numa.nodes()) == 1 else mmap.MADV_NOHUGEPAGE
    ctypes.CDLL(None).madvise(
        ctypes.c_void_p(region.data.data_ptr()), ctypes.c_size_t(size), advice
    )
    return region


class Arena:
    """Where a host copy is built. What is never allocated takes no memory."""

    def __init__(self, most: int) -> None:
        self.region, self.used = _mapped(most), 0

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Zeros. The first dimension is the experts."""
        start, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += _in_pages(size)
        data = self.region.data[start : start + size]
        numa.spread(data, size // shape[0])
        return data.view(dtype).view(shape)

    def holding(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` if it lies here, else a copy that does."""
        inside = 0 <= self._offset(tensor) < self.used
        return tensor if inside else self.allocate(tensor.shape, tensor.dtype).copy_(tensor)

    def describe(self, layer: ExpertWeights) -> StoredLayer:
        tensors = {}
        for name, tensor in layer.converted(self.holding).tensors().items():
            dtype: Any = str(tensor.dtype).removeprefix("torch.")
            tensors[name] = StoredTensor(self._offset(tensor), dtype, tuple(tensor.shape))
        return StoredLayer(tensors, layer.activation, layer.weight_on_input, layer.format.layouts)

    def _offset(self, tensor: torch.Tensor) -> int:
        return tensor.data_ptr() - self.region.data.data_ptr()


class HostCopy:
    def __init__(self, manifest: Manifest, descriptor: int) -> None:
        """The copy in that memory, which may be another process's."""
        self.manifest, self.region = manifest, _mapped(manifest.size, descriptor)

    @classmethod
    def taking(cls, layers: list[ExpertWeights], arena: Arena | None = None) -> "HostCopy":
        """Moves the layers here and empties the list, so only one is ever held twice.

        What they have in `arena` stays where it is, and the rest joins it.
        """
        sizes = [_in_pages(x.nbytes) for layer in layers for x in layer.tensors().values()]
        arena = arena or Arena(sum(sizes))
        stored = tuple(arena.describe(layers.pop(0)) for _ in range(len(layers)))
        copy = cls(Manifest(arena.used, stored), arena.region.fd)
        arena.region.close()
        return copy

    def layers(self, backend: Backend | None = None) -> list[ExpertWeights]:
        """As the host addresses them, or `backend`, for which that pins them."""
        data = (backend or host()).view(self.region)
        return [self._layer(data, layer) for layer in self.manifest.layers]

    def _layer(self, data: torch.Tensor, layer: StoredLayer) -> ExpertWeights:
        tensors = dict(self._tensors(data, layer))
        return ExpertWeights(
            **{name: tensors[name] for name in FIELDS if name in tensors},
            activation=layer.activation,
            weight_on_input=layer.weight_on_input,
            format=Packed.of(layer.layouts, tensors) if layer.layouts else UNQUANTISED,
        )

    @staticmethod
    def _tensors(data: torch.Tensor, layer: StoredLayer) -> Iterator[tuple[str, Any]]:
        for name, stored in layer.tensors.items():
            dtype = getattr(torch, stored.dtype)
            end = stored.offset + math.prod(stored.shape) * dtype.itemsize
            if end > len(data) or stored.offset % mmap.PAGESIZE:
                raise ProtocolError(f"the experts' {name} does not lie within their memory")
            yield name, data[stored.offset : end].view(dtype).view(stored.shape)
