"""A layer of routed experts as one call of the C kernel, with no torch operator in between."""

import ctypes
import threading
from collections.abc import Sequence

import torch

from afdserve.experts.cpu import matmul
from afdserve.experts.cpu.matmul import FEW_ROWS, Format, Kernel
from afdserve.experts.reference import ExpertWeights

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swigluoai")
"""In the order of layer.c."""
PANEL = 16
SEVERAL_ROWS = 2
"""Below this many rows for each expert, float32 arithmetic keeps up with the memory."""


class _Layer(ctypes.Structure):
    _fields_ = [
        *[(name, ctypes.c_void_p) for name in ("up", "down", "up_bias", "down_bias")],
        *[(name, ctypes.c_int64) for name in ("experts", "hidden", "width", "activation")],
        ("weight_on_input", ctypes.c_int64),
    ]


class _Scratch(threading.local):
    """Kept between calls and shared by all layers, because fresh pages are slow to touch."""

    size = address = 0

    def reserve(self, size: int) -> int:
        if size > self.size:
            self._floats = torch.empty(size, dtype=torch.float32, device="cpu")
            self.size, self.address = size, self._floats.data_ptr()
        return self.address


_scratch = _Scratch()


class CompiledLayer:
    @classmethod
    def of(cls, layer: ExpertWeights) -> "CompiledLayer | None":
        """None if there is no kernel, or it does not take such a layer."""
        if layer.format.layouts:
            return None
        suits = all(map(matmul.suits_kernel, (layer.up, layer.down)))
        alike = layer.up.dtype == layer.down.dtype and layer.activation in ACTIVATIONS
        return cls(layer, kernel) if suits and alike and (kernel := matmul.kernel()) else None

    def __init__(self, layer: ExpertWeights, kernel: Kernel) -> None:
        biases = [
            b if b is None else b.float().contiguous() for b in (layer.up_bias, layer.down_bias)
        ]
        self._tensors = [layer.up, layer.down, *biases]
        self._experts, self._hidden, width = layer.down.shape
        self._layer = _Layer(
            *[None if tensor is None else tensor.data_ptr() for tensor in self._tensors],
            *layer.down.shape, ACTIVATIONS.index(layer.activation), layer.weight_on_input,
        )  # fmt: skip
        self._function = kernel.expert_layer
        self._floats_a_pick = 2 * max(self._hidden, 2 * width) + 3
        self._exact = matmul.float_format(layer.up)
        self.formats = {self._exact}
        if self._exact == Format.WIDENED and self._hidden % 32 == width % 32 == 0:
            self.formats |= kernel.formats & {Format.PAIRS, Format.PANELS}

    def format_for(self, dtype: torch.dtype, picks: int) -> Format | None:
        """The fastest that keeps `dtype`'s precision; None if torch is faster or must be used."""
        rows = picks / self._experts
        if dtype not in (torch.bfloat16, torch.float32):
            return None
        if dtype == torch.bfloat16 and rows >= SEVERAL_ROWS:
            if Format.PANELS in self.formats:
                return Format.PANELS
            if Format.PAIRS in self.formats and rows <= FEW_ROWS:
                return Format.PAIRS
        return self._exact if rows <= matmul.few_rows(dtype) else None

    def __call__(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, format: Format
    ) -> torch.Tensor:
        """`hidden` is float32 or bfloat16, and `format` one of `formats`."""
        rows = [part.contiguous() for part in (hidden, ids.int(), weights.float())]
        rows.append(torch.empty_like(rows[0]))
        if len(ids) != len(hidden) or not self.takes(rows, len(hidden)):
            raise ValueError(
                f"Hidden states {tuple(hidden.shape)}, ids {tuple(ids.shape)} and weights "
                f"{tuple(weights.shape)} do not fit each other and a hidden size of {self._hidden}."
            )
        self.run(rows, len(hidden), format)
        return rows[3]

    def takes(self, rows: Sequence[torch.Tensor], tokens: int) -> bool:
        """Whether the kernel can use the hidden states, ids, weights and output as they are."""
        hidden, ids, weights, out = rows
        return (
            (ids.dtype, weights.dtype, out.dtype) == (torch.int32, torch.float32, hidden.dtype)
            and hidden.shape[1:] == out.shape[1:] == (self._hidden,)
            and ids.shape[1:] == weights.shape[1:]
            and all(p.is_cpu and p.is_contiguous() and p.shape[0] >= tokens for p in rows)
        )

    def run(
        self,
        rows: Sequence[torch.Tensor],
        tokens: int,
        format: Format,
        first: int = 0,
        load: torch.Tensor | None = None,
    ) -> None:
        """On `rows` that it `takes`. `ExpertBank.in_place` describes the rest."""
        hidden, ids, weights, out = rows
        top_k = ids.shape[1]
        self._function(
            ctypes.addressof(self._layer), hidden.data_ptr(), ids.data_ptr(), weights.data_ptr(),
            out.data_ptr(), None if load is None else load.data_ptr(),
            _scratch.reserve((tokens * top_k + PANEL) * self._floats_a_pick),
            first, tokens, top_k, hidden.dtype == torch.bfloat16, format, torch.get_num_threads(),
        )  # fmt: skip
