"""A layer's experts, from where a loader said that they lie to their packed matrices."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from afdserve.errors import ConfigError
from afdserve.experts.packing import Allocate, PackedMatrices
from afdserve.experts.quantised import Quantised
from afdserve.vllm_plugin.quantised.deferred import Deferred, Watcher
from afdserve.vllm_plugin.quantised.matrices import faulty

WEIGHTS_IN_HAND = 1 << 26
"""The most that are read and rearranged at once, unless one expert has more."""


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

    def _each(self) -> Iterator[Deferred]:
        return (part for parts in self._parts for part in parts.values())

    def _fill(self, put: Callable[[int, int, Deferred], object], count: int) -> None:
        """Puts the parts of the first `count` experts.

        Each thread takes whole experts. Threads that shared every small operator would wait for
        each other so often that a busy host would slow them several times over.
        """
        threads = torch.get_num_threads()
        workers = max(min(threads, WEIGHTS_IN_HAND // math.prod(self.shape[1:])), 1)

        @torch.inference_mode()
        def fill(expert: int) -> None:
            for row, part in self._parts[expert].items():
                put(expert, row, part)

        # New threads begin with this. vLLM's CPU worker disables the public name.
        torch._C.set_num_threads(threads // workers)
        try:
            with ThreadPoolExecutor(workers, "afd-loading") as pool:
                list(pool.map(fill, range(count)))
        finally:
            torch._C.set_num_threads(threads)

    def _codes(self, part: Deferred) -> Quantised:
        if (matrix := part.quantised()) is None:
            raise faulty(part.matrices.main, "is not in 4 bits or FP8, row by row")
        return matrix

    @property
    def is_quantised(self) -> bool:
        return any(part.matrices.bits <= 8 for part in self._each())

    def packed_bytes(self) -> int:
        """Packs the first expert on trial. `ConfigError` says why they cannot stay packed."""
        first = self._parts[0][0].matrices
        for part in self._each():
            if (type(part.matrices), part.matrices.bits) != (type(first), first.bits):
                raise ConfigError(f"{part.matrices.main.name} is stored unlike {first.main.name}.")
        codes, packing = self.packed(count=1)
        tensors = [codes, *(getattr(packing, x.name) for x in dataclasses.fields(packing)[1:])]
        return len(self._parts) * sum(x.nbytes for x in tensors if x is not None)

    def packed(self, allocate: Allocate | None = None, count: int | None = None) -> PackedMatrices:
        """Of the first `count` experts, or all."""
        like = self._codes(self._parts[0][0])
        stack = PackedMatrices.empty(count or len(self._parts), self.shape[1], like, allocate)
        self._fill(lambda at, row, part: stack.put(at, row, self._codes(part)), len(stack.codes))
        return stack

    @property
    def plain_dtype(self) -> torch.dtype:
        """The CPU's float32 kernel reads bfloat16 too."""
        narrow = {part.dtype for part in self._each()} == {torch.bfloat16}
        return torch.bfloat16 if narrow and self.dtype == torch.float32 else self.dtype

    def plain_bytes(self) -> int:
        return math.prod(self.shape) * self.plain_dtype.itemsize

    def plain(self, allocate: Allocate | None = None) -> torch.Tensor:
        shape, dtype = tuple(self.shape), self.plain_dtype
        values = allocate(shape, dtype) if allocate else torch.empty(shape, dtype=dtype)
        self._fill(
            lambda at, row, part: values[at, row : row + len(part)].copy_(part.read()), len(values)
        )
        return values
