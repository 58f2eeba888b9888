"""A layer's experts, from where a loader said that they lie to their packed matrices."""

import dataclasses
import math
from collections.abc import Iterator

import torch

from afdserve.errors import ConfigError
from afdserve.experts.packing import Allocate, PackedMatrices
from afdserve.experts.quantised import Quantised
from afdserve.vllm_plugin.quantised.deferred import Deferred, Watcher
from afdserve.vllm_plugin.quantised.matrices import faulty


class Stack:
    """What a loader copied into one [experts, rows, columns] parameter on the meta device."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self.shape, self.dtype = parameter.shape, parameter.dtype
        self._parts: list[dict[int, Deferred]] = [{} for _ in parameter]
        """Of each expert, by their first row."""
        self._watcher = Watcher(parameter, self.note)

    def note(self, target: torch.Tensor, source: Deferred) -> None:
        """`target` is a view of the parameter, of whole rows of one or more experts."""
        rows, columns = self.shape[1:]
        if target.dim() == 3:
            for pair in zip(target, source, strict=True):
                self.note(*pair)
        elif target.shape[1:] != (columns,) or target.stride() != (columns, 1):
            raise self._misfit(source)
        else:
            expert, row = divmod(int(target.storage_offset()) // columns, rows)
            self._parts[expert][row] = source

    def _misfit(self, part: Deferred) -> ConfigError:
        fault = f"gives {list(part.shape)} weights, which do not fill {list(self.shape[1:])}"
        return faulty(part.matrices.main, fault)

    def absent(self) -> int | None:
        """The first expert that lacks a part. A part of the wrong height raises `ConfigError`."""
        rows = self.shape[1]
        for expert, parts in enumerate(self._parts):
            for part in parts.values():
                if len(part) not in (rows, rows // 2):
                    raise self._misfit(part)
            if sum(map(len, parts.values())) != rows:
                return expert
        return None

    def _each(self) -> Iterator[tuple[int, int, Deferred]]:
        return ((expert, *x) for expert, parts in enumerate(self._parts) for x in parts.items())

    def _codes(self, part: Deferred) -> Quantised:
        if (matrix := part.quantised()) is None:
            raise faulty(part.matrices.main, "is not in 4 bits or FP8, row by row")
        return matrix

    @property
    def is_quantised(self) -> bool:
        return any(part.matrices.bits <= 8 for _, _, part in self._each())

    def packed_bytes(self) -> int:
        """Packs the first expert on trial. `ConfigError` says why they cannot stay packed."""
        first = self._parts[0][0].matrices
        for _, _, part in self._each():
            if (type(part.matrices), part.matrices.bits) != (type(first), first.bits):
                raise ConfigError(f"{part.matrices.main.name} is stored unlike {first.main.name}.")
        codes, packing = self.packed(count=1)
        tensors = [codes, *(getattr(packing, x.name) for x in dataclasses.fields(packing)[1:])]
        return len(self._parts) * sum(x.nbytes for x in tensors if x is not None)

    def packed(self, allocate: Allocate | None = None, count: int | None = None) -> PackedMatrices:
        """Of the first `count` experts, or all. One part at a time is held twice."""
        like = self._codes(self._parts[0][0])
        stack = PackedMatrices.empty(count or len(self._parts), self.shape[1], like, allocate)
        for expert, parts in enumerate(self._parts[:count]):
            for row, part in parts.items():
                stack.put(expert, row, self._codes(part))
        return stack

    @property
    def plain_dtype(self) -> torch.dtype:
        """The CPU's float32 kernel reads bfloat16 too."""
        narrow = {part.dtype for _, _, part in self._each()} == {torch.bfloat16}
        return torch.bfloat16 if narrow and self.dtype == torch.float32 else self.dtype

    def plain_bytes(self) -> int:
        return math.prod(self.shape) * self.plain_dtype.itemsize

    def plain(self, allocate: Allocate | None = None) -> torch.Tensor:
        shape, dtype = tuple(self.shape), self.plain_dtype
        values = allocate(shape, dtype) if allocate else torch.empty(shape, dtype=dtype)
        for expert, row, part in self._each():
            values[expert, row : row + len(part)] = part.read()
        return values
