"""A layer of routed experts on the CPU."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F

from afdserve.experts.bank import ExpertBank
from afdserve.experts.cpu.layer import CompiledLayer
from afdserve.experts.cpu.matmul import grouped_matmul, narrowed
from afdserve.experts.formats import UNQUANTISED, Packed
from afdserve.experts.reference import ACTIVATIONS, ExpertWeights, reference_experts


class CpuExperts(ExpertBank):
    """Computes `reference_experts`, reading each chosen expert's weights once."""

    def __init__(self, layer: ExpertWeights) -> None:
        self.weights = dataclasses.replace(layer, up=narrowed(layer.up), down=narrowed(layer.down))
        self._compiled = CompiledLayer.of(self.weights)

    @classmethod
    def of(cls, layer: ExpertWeights, total: int) -> Self | None:
        return cls(layer) if layer.format == UNQUANTISED or layer.format.layouts else None

    def __call__(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        compiled = self._compiled
        if compiled and (formats := compiled.format_for(hidden.dtype, ids.numel())):
            return compiled(hidden, ids, weights, formats)
        if isinstance(self.weights.format, Packed):
            return reference_experts(self.weights, hidden, ids, weights)
        return self._in_steps(hidden, ids, weights)

    def in_place(
        self, rows: Sequence[torch.Tensor], tokens: int, first: int, load: torch.Tensor
    ) -> bool:
        compiled = self._compiled
        if not compiled or not compiled.takes(rows, tokens):
            return False
        formats = compiled.format_for(rows[0].dtype, tokens * rows[1].shape[1])
        if formats:
            compiled.run(rows, tokens, formats, first, load)
        return formats is not None

    def _in_steps(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        layer = self.weights
        chosen = ids.numpy().reshape(-1)
        picks = np.flatnonzero((chosen >= 0) & (chosen < len(layer.up)))
        if not len(picks):
            return torch.zeros_like(hidden)
        order = np.argsort(chosen[picks], kind="stable")
        expert_of_row = chosen[picks[order]].astype(np.int64)
        starts = np.flatnonzero(np.diff(expert_of_row, prepend=-1, append=-1))
        experts = expert_of_row[starts[:-1]]
        token_of_pick = picks // ids.shape[1]
        weight = torch.from_numpy(weights.numpy().reshape(-1)[picks])

        x = hidden.index_select(0, torch.from_numpy(token_of_pick[order]))
        if layer.weight_on_input:
            x *= weight[order, None]
        x = grouped_matmul(x, layer.up, experts, starts)
        if layer.up_bias is not None:
            x += layer.up_bias[expert_of_row]
        x = grouped_matmul(ACTIVATIONS[layer.activation](x), layer.down, experts, starts).float()
        if layer.down_bias is not None:
            x += layer.down_bias[expert_of_row]
        # A weighted sum of each token's rows; index_add_ would take as long as the products.
        return F.embedding_bag(
            torch.from_numpy(np.argsort(order)),
            x,
            torch.from_numpy(np.searchsorted(token_of_pick, np.arange(len(hidden)))),
            mode="sum",
            per_sample_weights=None if layer.weight_on_input else weight,
        ).to(hidden.dtype)


BANKS = (CpuExperts,)
