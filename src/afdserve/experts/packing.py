"""The packed layout of quantised matrices, which docs/kernels.md draws.

Rows are taken STRIP at a time, and are the last dimension of every tensor. So a vector's lanes are
rows, a group's scales are one vector, and a strip is one unbroken run of memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F

from afdserve.errors import ConfigError
from afdserve.experts.manifest import Layout
from afdserve.experts.quantised import Quantised

STRIP = 32
"""Rows and columns are both padded with zeros to a multiple of this."""
LEAST_GROUP = 16
Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]
"""Gives zeros of a shape and dtype."""


def padded(size: int) -> int:
    return size + -size % STRIP


@dataclass(frozen=True)
class Packing:
    """What a stack of matrices has beside its codes. Each tensor's first dimension is the stack.

    Where a strip's rows all share their factors or FP8 scales, the last dimension is 1.
    """

    PARTS: ClassVar = ("scales", "zeros", "factors", "order")

    layout: Layout
    scales: torch.Tensor
    """[strips, groups, STRIP or 1]"""
    zeros: torch.Tensor | None = None
    """uint8 [strips, groups, STRIP]"""
    factors: torch.Tensor | None = None
    """float32 [strips, 1, STRIP or 1]"""
    order: torch.Tensor | None = None
    """int32 [columns]: the column of the input that each stored column multiplies."""

    def dequantise(self, codes: torch.Tensor, index: int) -> torch.Tensor:
        """The matrix `index` in float32, from its `codes`."""
        layout = self.layout

        def by_row(strips: torch.Tensor) -> torch.Tensor:
            return strips.expand(-1, -1, STRIP).transpose(1, 2).flatten(0, 1)[: layout.rows]

        codes = by_row(codes).contiguous().view(torch.uint8)
        if layout.kind != "fp8":
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        codes, scales = codes[:, : layout.columns], by_row(self.scales[index])
        zeros = None if self.zeros is None else by_row(self.zeros[index])
        values = Quantised(layout.kind, codes, scales, (1, layout.group), zeros).dequantise()
        if self.factors is not None:
            values *= by_row(self.factors[index])
        return values if self.order is None else values[:, self.order[index].argsort()]


class PackedMatrices(NamedTuple):
    """Like matrices, such as one layer's DOWN. Packing only rearranges: it changes no value."""

    codes: torch.Tensor
    """[count, strips, words, STRIP]. An int32 has 8 columns and an int16 2 of FP8, lowest first."""
    packing: Packing

    @classmethod
    def empty(
        cls, count: int, rows: int, like: Quantised, allocate: Allocate | None = None
    ) -> "PackedMatrices":
        """Room for matrices of `rows`, each in one or more parts such as `like`."""
        zeros: Allocate = allocate or (
            lambda shape, dtype: like.codes.new_zeros(shape, dtype=dtype)
        )
        layout = _layout(like, rows)
        height, strips, columns = len(like.codes), padded(rows) // STRIP, padded(layout.columns)
        groups = like.scales.shape[1]
        factor_lanes = 1 if height == rows or height % STRIP == 0 else STRIP
        fp8, tall = like.kind == "fp8", like.block[0] % STRIP == 0 or like.block[0] >= height
        lanes = factor_lanes if fp8 and tall else STRIP
        words, word = (columns // 2, torch.int16) if fp8 else (columns // 8, torch.int32)
        packing = Packing(
            layout,
            zeros((count, strips, groups, lanes), torch.float32 if fp8 else like.scales.dtype),
            None if like.zeros is None else zeros((count, strips, groups, STRIP), torch.uint8),
            None if like.factor is None else zeros((count, strips, 1, factor_lanes), torch.float32),
            None if like.column_groups is None else zeros((count, layout.columns), torch.int32),
        )
        return cls(zeros((count, strips, words, STRIP), word), packing)

    def put(self, index: int, first_row: int, part: Quantised) -> None:
        """Parts may come in any order."""
        packing, codes, height = self.packing, part.codes, len(part.codes)
        layout = _layout(part, packing.layout.rows)
        extras = (part.zeros, part.factor, part.column_groups)
        rooms = (packing.zeros, packing.factors, packing.order)
        if layout != packing.layout or [x is None for x in extras] != [x is None for x in rooms]:
            raise ConfigError(
                "A layer's experts, or an expert's gate and up, are quantised in different ways. "
                "Use a checkpoint that treats them alike."
            )
        if packing.order is not None and part.column_groups is not None:
            _put_order(packing.order[index], part.column_groups, layout.group)
            codes = codes.index_select(1, packing.order[index])
        _put_rows(self.codes[index], first_row, _words(codes, layout))
        for stack, blocks in ((packing.scales, part.scales), (packing.zeros, part.zeros)):
            if stack is not None and blocks is not None:
                _put_rows(stack[index], first_row, blocks[torch.arange(height) // part.block[0]])
        if packing.factors is not None and part.factor is not None:
            _put_rows(
                packing.factors[index],
                first_row,
                codes.new_full((height, 1), part.factor, dtype=torch.float32),
            )


def _put_rows(strips: torch.Tensor, first: int, rows: torch.Tensor) -> None:
    if strips.shape[2] == 1:
        first, rows = first // STRIP, rows[::STRIP]
        strips[first : first + len(rows), :, 0] = rows
    elif first % STRIP == len(rows) % STRIP == 0:
        whole = rows.unflatten(0, (-1, STRIP)).transpose(1, 2)
        strips[first // STRIP :][: len(whole)] = whole
    else:
        row = first + torch.arange(len(rows))
        strips[row // STRIP, :, row % STRIP] = rows.to(strips.dtype)


def _words(codes: torch.Tensor, layout: Layout) -> torch.Tensor:
    pairs = F.pad(codes, (0, -layout.columns % STRIP)).contiguous().view(torch.int16)
    return pairs if layout.kind == "fp8" else (pairs | pairs >> 4).byte().view(torch.int32)


def _layout(part: Quantised, rows: int) -> Layout:
    columns = part.codes.shape[1]
    group = part.block[1] if part.block[1] < columns else padded(columns)
    if group % LEAST_GROUP:
        raise ConfigError(
            f"Weights are quantised in groups of {group}. Use a checkpoint whose groups are a "
            f"multiple of {LEAST_GROUP}, or whole rows."
        )
    blocks = -(-len(part.codes) // part.block[0]), -(-columns // group)
    floats = (torch.float32, torch.bfloat16, torch.float16)
    if (
        part.codes.dtype != torch.uint8
        or part.scales.dtype not in ((torch.uint8,) if "fp4" in part.kind else floats)
        or part.scales.shape != blocks
        or (part.zeros is not None and (part.zeros.dtype, part.kind) != (torch.uint8, "int4"))
        or (part.zeros is not None and part.zeros.shape != blocks)
    ):
        raise ValueError(f"{part.kind} needs uint8 codes, and {blocks} scales of its kind.")
    return Layout(part.kind, rows, columns, group)


def _put_order(stored: torch.Tensor, column_groups: torch.Tensor, group: int) -> None:
    groups, order = column_groups.sort(stable=True)
    even = torch.arange(len(order), device=order.device) // group
    if (groups != even).any() or (stored.any() and (stored != order).any()):
        raise ConfigError(
            "The checkpoint's activation order has groups of unequal size, or differs between an "
            "expert's gate and up. Use one that was quantised without activation order."
        )
    stored.copy_(order)
