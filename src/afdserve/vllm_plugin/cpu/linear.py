"""Dense layers through the experts' CPU kernel, which is what makes decoding fast."""

import numpy as np
import torch
from torch import nn

from afdserve.experts.cpu.matmul import grouped_matmul, narrowed

_ONLY = np.zeros(1, dtype=np.int64)


def _product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1])
    product = grouped_matmul(rows, weight[None], _ONLY, np.array([0, len(rows)], dtype=np.int64))
    return product.view(*x.shape[:-1], len(weight))


_library = torch.library.Library("afdserve", "FRAGMENT")
_library.define("linear(Tensor x, Tensor weight) -> Tensor")
_library.impl("linear", _product, "CPU")
_library.impl("linear", lambda x, weight: x.new_empty(*x.shape[:-1], len(weight)), "Meta")


def prepare_linear(layer: nn.Module, remove_weight: bool) -> None:
    """Stands in for vLLM's `dispatch_cpu_unquantized_gemm`, which needs its compiled kernels."""
    original = layer.get_parameter("weight")
    if original.dim() != 2:
        return
    packed = narrowed(original.data)
    if remove_weight:
        layer.weight = nn.Parameter(original.new_empty(0), requires_grad=False)

    def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        product = torch.ops.afdserve.linear if torch.compiler.is_compiling() else _product
        return product(x, packed) if bias is None else product(x, packed) + bias

    layer.cpu_linear = linear  # type: ignore[assignment]
