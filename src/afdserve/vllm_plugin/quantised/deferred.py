"""A tensor that stands for a checkpoint's weight, and reads it only when its values are needed.

A model's loader cuts, turns and copies it like any other. So the model's own code says which
expert and which rows each matrix is, and a rank reads only what it holds.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_map_only

from afdserve.experts.quantised import Quantised
from afdserve.vllm_plugin.quantised.matrices import Matrices, faulty

aten = torch.ops.aten


@dataclasses.dataclass
class _Source:
    matrices: Matrices
    changed: torch.Tensor | None = None
    """All of the values, once a loader has written to them."""


class Watcher:
    """It is told of whatever `Deferred` is copied into its parameter, on the meta device."""

    _of_storage: ClassVar[Any] = weakref.WeakValueDictionary()

    def __init__(
        self, parameter: torch.Tensor, tell: Callable[[torch.Tensor, "Deferred"], None]
    ) -> None:
        self._storage, self.tell = parameter.untyped_storage(), tell
        self._of_storage[self._storage._cdata] = self

    @classmethod
    def of(cls, view: torch.Tensor) -> "Watcher | None":
        watcher: Watcher | None = cls._of_storage.get(view.untyped_storage()._cdata)
        return watcher


class Deferred(torch.Tensor):
    """A view of `Matrices`. Its strides are those that it would have in their plain values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _source: _Source
    _view: torch.Tensor

    @classmethod
    def of(cls, matrices: Matrices) -> "Deferred":
        whole = torch.empty(matrices.shape, dtype=matrices.dtype, device="meta")
        return cls._viewing(_Source(matrices), whole)

    @classmethod
    def _viewing(cls, source: _Source, view: torch.Tensor) -> "Deferred":
        where = view.shape, view.stride(), view.storage_offset()
        self = cls._make_wrapper_subclass(cls, *where, dtype=view.dtype, device=torch.device("cpu"))
        self._source, self._view = source, view
        return self

    @property
    def matrices(self) -> Matrices:
        return self._source.matrices

    def __repr__(self, **unused: Any) -> str:  # type: ignore[override]
        return f"Deferred({self.matrices.main.name}, {list(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        if operator.is_view and operator is not aten.view.dtype and isinstance(first, cls):
            views = operator(first._view, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda x: cls._viewing(first._source, x), views)
        if operator is aten.copy_.default and not isinstance(first, cls):
            return args[1]._copy_to(first)
        writes_itself = operator._schema.is_mutable and isinstance(first, cls)
        if writes_itself and first._source.changed is None:
            first._source.changed = cls.of(first.matrices).read()
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        result = operator(*args, **kwargs)
        return first if writes_itself else result

    def _copy_to(self, target: torch.Tensor) -> torch.Tensor:
        if target.shape.numel() != self.shape.numel() or target.shape[-1:] != self.shape[-1:]:
            fault = f"gives {list(self.shape)} weights where the model has {list(target.shape)}"
            raise faulty(self.matrices.main, fault)
        if not target.is_meta:
            target.copy_(self.read())
        elif watcher := Watcher.of(target):
            watcher.tell(target, self)
        return target

    def _place(self) -> tuple[int, int, int]:
        """The first value's matrix, row and column."""
        rows, columns = self.matrices.shape[-2:]
        index, within = divmod(int(self.storage_offset()), rows * columns)
        return index, *divmod(within, columns)

    def _span(self) -> range:
        """The matrices that it touches."""
        steps = zip(self.shape, self.stride(), strict=True)
        last = int(self.storage_offset()) + sum((size - 1) * step for size, step in steps)
        return range(
            self._place()[0], last // self.matrices.shape[-2] // self.matrices.shape[-1] + 1
        )

    def read(self) -> torch.Tensor:
        """Its values, dequantised."""
        if not self.shape.numel():
            return torch.empty(self.shape, dtype=self.dtype)
        values, start = self._source.changed, self.storage_offset()
        if values is None:
            each = [self.matrices.values(index) for index in self._span()]
            values = torch.stack(each) if len(each) > 1 else each[0].contiguous()
            start %= each[0].numel()
        return values.as_strided(self.shape, self.stride(), start)

    def quantised(self) -> Quantised | None:
        """Its codes, if it is whole rows of a matrix in a format that experts can keep."""
        matrices, (index, row, column) = self.matrices, self._place()
        rows, columns = matrices.shape[-2:]
        upright = self.stride() == (columns, 1) and self.shape[1] == columns and not column
        turned = self.stride() == (1, columns) and self.shape[1] == rows and not row
        if self._source.changed is not None or len(self._span()) > 1 or not (upright or turned):
            return None
        whole = matrices.quantised(index)
        if whole is None or (matrices.bits == 8) != (whole.kind == "fp8"):
            return None
        if upright:
            return _rows(whole, row, len(self))
        if whole.kind != "fp8":
            return None
        turned_whole = Quantised("fp8", whole.codes.T, whole.scales.T, whole.block[::-1])
        return _rows(turned_whole, column, len(self))


def _rows(whole: Quantised, first: int, count: int) -> Quantised:
    height, width = whole.block
    if count == len(whole.codes):
        return whole
    if height >= len(whole.codes):
        return dataclasses.replace(whole, codes=whole.codes[first : first + count])
    step = 1 if count % height or first % height else height
    blocks = torch.arange(first, first + count, step) // height
    return dataclasses.replace(
        whole,
        codes=whole.codes[first : first + count],
        scales=whole.scales[blocks],
        zeros=None if whole.zeros is None else whole.zeros[blocks],
        block=(step, width),
    )
