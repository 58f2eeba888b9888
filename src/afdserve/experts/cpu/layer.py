"""A layer of routed experts as one call of the C kernel, with no torch operator in between."""

import ctypes
from collections.abc import Sequence

import torch

from afdserve.experts.cpu import matmul
from afdserve.experts.cpu.matmul import FEW_ROWS, PANEL, Format, Formats, Kernel, scratch
from afdserve.experts.cpu.packed import Described, arithmetic
from afdserve.experts.formats import Packed
from afdserve.experts.packing import padded
from afdserve.experts.reference import ACTIVATIONS, ExpertWeights

ROW_DTYPES = (torch.bfloat16, torch.float32)
SEVERAL_ROWS = 2
"""Below this many rows for each expert, float32 arithmetic keeps up with the memory."""


class _Layer(ctypes.Structure):
    _fields_ = [
        *[(name, ctypes.c_void_p) for name in ("up", "down", "up_bias", "down_bias")],
        *[(name, ctypes.c_void_p) for name in ("up_packing", "down_packing")],
        *[(name, ctypes.c_int64) for name in ("experts", "hidden", "width", "activation")],
        *[(name, ctypes.c_int64) for name in ("weight_on_input", "row_floats")],
    ]


class CompiledLayer:
    @classmethod
    def of(cls, layer: ExpertWeights) -> "CompiledLayer | None":
        """None if there is no kernel, or it does not take such a layer."""
        alike = layer.up.dtype == layer.down.dtype
        plain = alike and all(map(matmul.suits_kernel, (layer.up, layer.down)))
        packed = layer.format.layouts and all(x.is_contiguous() for x in layer.tensors().values())
        return cls(layer, kernel) if (plain or packed) and (kernel := matmul.kernel()) else None

    def __init__(self, layer: ExpertWeights, kernel: Kernel) -> None:
        biases = [
            b if b is None else b.float().contiguous() for b in (layer.up_bias, layer.down_bias)
        ]
        self._tensors, self._kernel = [layer.up, layer.down, *biases], kernel
        self._experts, (self._hidden, width) = len(layer.up), layer.sizes
        self._packings = layer.format.packings if isinstance(layer.format, Packed) else ()
        self._described = [Described.of(packing) for packing in self._packings]
        dtypes = (*ROW_DTYPES, torch.float16) if self._packings else ()
        self._packed_formats = {each: arithmetic(kernel, each, *self._packings) for each in dtypes}
        inputs = [each.stride // 4 for each in self._described]
        row_floats = max(padded(self._hidden), padded(2 * width), *inputs)
        self._layer = _Layer(
            *[None if tensor is None else tensor.data_ptr() for tensor in self._tensors],
            *([ctypes.addressof(each) for each in self._described] or [0, 0]),
            self._experts, self._hidden, width, [*ACTIVATIONS].index(layer.activation),
            layer.weight_on_input, row_floats,
        )  # fmt: skip
        self._floats_a_pick = 2 * row_floats + 3
        self._exact = matmul.float_format(layer.up)
        self.formats = {self._exact}
        if self._exact == Format.WIDENED and self._hidden % 32 == width % 32 == 0:
            self.formats |= kernel.formats & {Format.PAIRS, Format.PANELS}

    def format_for(self, dtype: torch.dtype, picks: int) -> Formats | None:
        """The fastest that keep `dtype`'s precision; None if torch is faster or must be used."""
        if self._packings:
            return self._packed_formats.get(dtype)
        format = self._plain_format(dtype, picks)
        return None if format is None else (format, format)

    def _plain_format(self, dtype: torch.dtype, picks: int) -> Format | None:
        rows = picks / self._experts
        if dtype not in ROW_DTYPES:
            return None
        if dtype == torch.bfloat16 and rows >= SEVERAL_ROWS:
            if Format.PANELS in self.formats:
                return Format.PANELS
            if Format.PAIRS in self.formats and rows <= FEW_ROWS:
                return Format.PAIRS
        return self._exact if rows <= matmul.few_rows(dtype) else None

    def __call__(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, formats: Formats
    ) -> torch.Tensor:
        given = hidden if hidden.dtype in ROW_DTYPES else hidden.float()
        rows = [part.contiguous() for part in (given, ids.int(), weights.float())]
        rows.append(torch.empty_like(rows[0]))
        if len(ids) != len(hidden) or not self.takes(rows, len(hidden)):
            raise ValueError(
                f"Hidden states {tuple(hidden.shape)}, ids {tuple(ids.shape)} and weights "
                f"{tuple(weights.shape)} do not fit each other and a hidden size of {self._hidden}."
            )
        self.run(rows, len(hidden), formats)
        return rows[3].to(hidden.dtype)

    def takes(self, rows: Sequence[torch.Tensor], tokens: int) -> bool:
        """Whether the kernel can use the hidden states, ids, weights and output as they are."""
        hidden, ids, weights, out = rows
        return (
            (ids.dtype, weights.dtype, out.dtype) == (torch.int32, torch.float32, hidden.dtype)
            and hidden.dtype in ROW_DTYPES
            and hidden.shape[1:] == out.shape[1:] == (self._hidden,)
            and ids.shape[1:] == weights.shape[1:]
            and all(p.is_cpu and p.is_contiguous() and p.shape[0] >= tokens for p in rows)
        )

    def run(
        self,
        rows: Sequence[torch.Tensor],
        tokens: int,
        formats: Formats,
        first: int = 0,
        load: torch.Tensor | None = None,
    ) -> None:
        """On `rows` that it `takes`. `ExpertBank.in_place` describes the rest."""
        hidden, ids, weights, out = rows
        top_k = ids.shape[1]
        self._kernel.expert_layer(
            ctypes.addressof(self._layer), hidden.data_ptr(), ids.data_ptr(), weights.data_ptr(),
            out.data_ptr(), None if load is None else load.data_ptr(),
            scratch.reserve((tokens * top_k + PANEL) * self._floats_a_pick),
            first, tokens, top_k, hidden.dtype == torch.bfloat16, *formats, torch.get_num_threads(),
        )  # fmt: skip
