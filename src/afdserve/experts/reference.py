"""What a layer of routed experts computes, written for reading."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from afdserve.errors import ConfigError
from afdserve.experts.formats import DOWN, UNQUANTISED, UP, ExpertFormat

Activation = Callable[[torch.Tensor], torch.Tensor]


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


ACTIVATIONS: dict[str, Activation] = {
    "silu": _gated(F.silu),
    "gelu": _gated(F.gelu),
    "gelu_tanh": _gated(_gelu_tanh),
    "swigluoai": _swiglu_oai,
}


@dataclass
class ExpertWeights:
    """`up` is [experts, 2 * width, hidden], gate first, and `down` [experts, hidden, width]."""

    up: torch.Tensor
    down: torch.Tensor
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    activation: str = "silu"
    weight_on_input: bool = False
    format: ExpertFormat = UNQUANTISED

    def tensors(self) -> dict[str, torch.Tensor]:
        """Those that it has, by name."""
        names = ("up", "down", "up_bias", "down_bias")
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}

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
