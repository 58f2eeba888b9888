"""What a layer of routed experts computes, written for reading."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F

from afdserve.errors import ConfigError
from afdserve.experts.formats import DOWN, UNQUANTISED, UP, ExpertFormat, Packed
from afdserve.experts.packing import PackedMatrices

Activation = Callable[[torch.Tensor], torch.Tensor]
FIELDS = ("up", "down", "up_bias", "down_bias")


def _gated(function: Activation) -> Activation:
    def activation(projected: torch.Tensor) -> torch.Tensor:
        gate, up = projected.chunk(2, dim=-1)
        return function(gate) * up

    return activation


def _gelu_tanh(x: torch.Tensor) -> torch.Tensor:
    return F.gelu(x, approximate="tanh")


def _swiglu_oai(projected: torch.Tensor) -> torch.Tensor:
    """gpt-oss: gate and up alternate, and both are clamped."""
    gate, up = projected[..., ::2].clamp(max=7.0), projected[..., 1::2].clamp(-7.0, 7.0)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def _swiglu_step(projected: torch.Tensor) -> torch.Tensor:
    gate, up = projected.chunk(2, dim=-1)
    return F.silu(gate).clamp(max=7.0) * up.clamp(-7.0, 7.0)


UNGATED = "relu2_no_mul"
ACTIVATIONS: dict[str, Activation] = {
    "silu": _gated(F.silu),
    "gelu": _gated(F.gelu),
    "gelu_tanh": _gated(_gelu_tanh),
    "swigluoai": _swiglu_oai,
    "swiglustep": _swiglu_step,
    UNGATED: lambda projected: F.relu(projected).square(),
}
"""By vLLM's names."""


@dataclass
class ExpertWeights:
    """`up` is [experts, 2 * width, hidden], gate first, and `down` [experts, hidden, width].

    With the activation `UNGATED`, `up` has no gate.
    In a packed format they hold those matrices' codes, in other shapes.
    """

    up: torch.Tensor
    down: torch.Tensor
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    activation: str = "silu"
    weight_on_input: bool = False
    format: ExpertFormat = UNQUANTISED

    @classmethod
    def packed(cls, up: PackedMatrices, down: PackedMatrices, **others: Any) -> Self:
        return cls(up.codes, down.codes, format=Packed((up.packing, down.packing)), **others)

    @property
    def sizes(self) -> tuple[int, int]:
        """The hidden size and the width."""
        if layouts := self.format.layouts:
            return layouts[DOWN].rows, layouts[DOWN].columns
        return self.down.shape[1], self.down.shape[2]

    def tensors(self) -> dict[str, torch.Tensor]:
        """All that its experts consist of, by name. Each is [experts, ...]."""
        own = {name: tensor for name in FIELDS if (tensor := getattr(self, name)) is not None}
        return own | self.format.tensors()

    def converted(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """The same kind of layer, with `function` of each of `tensors()`."""
        tensors = {name: function(tensor) for name, tensor in self.tensors().items()}
        own: dict[str, Any] = {name: tensors.get(name) for name in FIELDS}
        return dataclasses.replace(self, **own, format=self.format.with_tensors(tensors))

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ConfigError(
                f"Experts with the activation {self.activation!r} need a GPU. Other devices have "
                f"{', '.join(ACTIVATIONS)}."
            )


def reference_experts(
    layer: ExpertWeights, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """For each token, the weighted sum of its experts' outputs, computed in float32.

    `hidden` is [tokens, hidden_size]; `ids` and `weights` are [tokens, top_k]. An id outside the
    layer's experts adds nothing.
    """
    out = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in ids[(ids >= 0) & (ids < len(layer.up))].unique().tolist():
        tokens, choices = torch.where(ids == expert)
        x, weight = hidden[tokens].float(), weights[tokens, choices, None]
        up = layer.format.dequantise(layer.up[expert], UP, expert)
        down = layer.format.dequantise(layer.down[expert], DOWN, expert)
        y = (x * weight if layer.weight_on_input else x) @ up.T
        if layer.up_bias is not None:
            y += layer.up_bias[expert]
        y = ACTIVATIONS[layer.activation](y) @ down.T
        if layer.down_bias is not None:
            y += layer.down_bias[expert]
        out.index_add_(0, tokens, y if layer.weight_on_input else y * weight)
    return out.to(hidden.dtype)
