"""A layer of routed experts on an Ascend NPU, from torch_npu's own operators."""

from typing import NamedTuple, Self

import torch
import torch_npu

from afdserve.errors import ConfigError
from afdserve.experts.bank import ExpertBank
from afdserve.experts.formats import UNQUANTISED
from afdserve.experts.reference import ACTIVATIONS, ExpertWeights

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_WIDTH = 65535
"""The longest row that the grouped matmul takes."""


class _Projection(NamedTuple):
    """`weight` is [experts, in, out], and `bias` [experts, out]."""

    weight: torch.Tensor
    bias: torch.Tensor | None

    @classmethod
    def of(cls, weight: torch.Tensor, bias: torch.Tensor | None) -> "_Projection":
        if weight.dtype not in DTYPES:
            raise ConfigError(f"An NPU cannot compute experts in {weight.dtype}. Use bfloat16.")
        if max(weight.shape[1:]) > MAX_WIDTH:
            raise ConfigError(
                f"Experts {max(weight.shape[1:])} wide are beyond the NPU's limit, {MAX_WIDTH}. "
                "Use --ffn-devices cpu."
            )
        if bias is not None and weight.dtype != torch.float16:
            bias = bias.float()
        return cls(weight.transpose(1, 2).contiguous(), bias)

    def __call__(self, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """Expert e takes the next `counts[e]` rows. Any rows left over come out undefined."""
        (out,) = torch_npu.npu_grouped_matmul(
            [rows],
            [self.weight],
            bias=None if self.bias is None else [self.bias],
            group_list=counts,
            split_item=2,
            group_type=0,
            # A list of sizes (1) may not have one entry, but then it is also a running sum (0).
            group_list_type=int(len(counts) > 1),
        )
        return out


class NpuExperts(ExpertBank):
    """Computes `reference_experts` without waiting for the device."""

    def __init__(self, layer: ExpertWeights) -> None:
        self._up = _Projection.of(layer.up, layer.up_bias)
        self._down = _Projection.of(layer.down, layer.down_bias)
        self._activation, self._weight_on_input = layer.activation, layer.weight_on_input

    @classmethod
    def of(cls, layer: ExpertWeights, total: int) -> Self | None:
        return cls(layer) if layer.format == UNQUANTISED else None

    def __call__(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        held = len(self._up.weight)
        x, row_of_pick, counts, _ = torch_npu.npu_moe_init_routing_v2(
            hidden,
            ids.to(torch.int32),
            active_num=ids.numel(),
            expert_num=held + 1,
            active_expert_range=[0, held],
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            quant_mode=-1,
        )
        # A pick that is held elsewhere has row -1, and leaves a row at the end unused. A weight of
        # zero would not hide a NaN in some other row, so it reads the last one, which is zeroed.
        elsewhere = row_of_pick < 0
        row_of_pick = row_of_pick.masked_fill(elsewhere, len(x) - 1)
        shares = weights.to(hidden.dtype).masked_fill(elsewhere.view_as(weights), 0)
        if self._weight_on_input:
            x = x * x.new_zeros(len(x)).scatter_(0, row_of_pick.long(), shares.flatten())[:, None]
            shares = torch.ones_like(shares)

        x = self._up(x, counts)
        if self._activation == "silu":
            x = torch_npu.npu_swiglu(x)
        else:
            x = ACTIVATIONS[self._activation](x)
        x = self._down(x, counts)
        x[-1].masked_fill_(elsewhere.any(), 0)
        out: torch.Tensor = torch_npu.npu_moe_token_unpermute(x, row_of_pick, probs=shares)
        return out


BANKS = (NpuExperts,)
