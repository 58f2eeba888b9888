"""A layer of routed experts on the CPU."""

import dataclasses

import numpy as np
import torch

from afdserve.experts.cpu_matmul import grouped_matmul, narrowed
from afdserve.experts.reference import ACTIVATIONS, ExpertWeights


class CpuExperts:
    """Computes `reference_experts`, reading each chosen expert's weights once."""

    def __init__(self, layer: ExpertWeights) -> None:
        self._layer = dataclasses.replace(layer, up=narrowed(layer.up), down=narrowed(layer.down))

    def __call__(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        layer = self._layer
        chosen = ids.numpy().reshape(-1)
        picks = np.flatnonzero((chosen >= 0) & (chosen < len(layer.up)))
        if not len(picks):
            return torch.zeros_like(hidden)
        picks = picks[np.argsort(chosen[picks], kind="stable")]
        expert_of_pick = chosen[picks].astype(np.int64)
        experts, first = np.unique(expert_of_pick, return_index=True)
        starts = np.append(first, len(picks))
        tokens = torch.from_numpy(picks // ids.shape[1])
        weight = torch.from_numpy(weights.numpy().reshape(-1, 1)[picks])

        x = hidden.index_select(0, tokens)
        if layer.weight_on_input:
            x *= weight
        x = grouped_matmul(x, layer.up, experts, starts)
        if layer.up_bias is not None:
            x += layer.up_bias[expert_of_pick]
        x = grouped_matmul(ACTIVATIONS[layer.activation](x), layer.down, experts, starts).float()
        if layer.down_bias is not None:
            x += layer.down_bias[expert_of_pick]
        if not layer.weight_on_input:
            x *= weight
        return x.new_zeros(hidden.shape).index_add_(0, tokens, x).to(hidden.dtype)
