"""SiLU-gated experts on a Hopper GPU, in bfloat16, float16 or block FP8."""

import functools
import math
from collections.abc import Callable
from typing import Self

import torch
import triton

from afdserve.backends import backend_of
from afdserve.backends.cuda import HOPPER
from afdserve.config import MAX_LANE_TOKENS
from afdserve.experts import FP8_BLOCK
from afdserve.experts.bank import ExpertBank
from afdserve.experts.cuda import fused_large, fused_small
from afdserve.experts.cuda.batch import Batch
from afdserve.experts.cuda.fused_rows import FP8, GROUP, Rows, quantise_rows
from afdserve.experts.cuda.tiles import FP8 as FP8_TILES
from afdserve.experts.cuda.tiles import LARGE_FP8, LARGE_WIDE, WIDE, choose_tiles
from afdserve.experts.formats import BlockFp8, ExpertFormat, Unquantised
from afdserve.experts.reference import ExpertWeights

FORMATS: dict[type[ExpertFormat], tuple[tuple[torch.dtype, ...], int]] = {
    Unquantised: ((torch.bfloat16, torch.float16), 64),
    BlockFp8: ((FP8,), FP8_BLOCK),
}
"""For each, the weights' dtypes, and what their widths must be multiples of."""


@functools.cache
def _shared_batch(
    experts: int, hidden_size: int, top_k: int, dtype: torch.dtype, device: torch.device
) -> Batch:
    """For calls that come through no executor."""
    return Batch(experts, hidden_size, top_k, dtype, MAX_LANE_TOKENS, device)


def _scratch_rows(batch: Batch, name: str, fp8: bool, *shape: int) -> Rows:
    if not fp8:
        return batch.scratch(name, batch.dtype, *shape), None
    groups = math.prod(shape) // GROUP.value
    return batch.scratch(name, FP8, *shape), batch.scratch(name, torch.float32, groups)


class FusedExperts(ExpertBank):
    """Computes `reference_experts` for one shard of a layer of `total` experts."""

    keeps_to_its_batch = True

    def __init__(self, layer: ExpertWeights, total: int) -> None:
        """Takes `layer.up` over, and reorders its rows in place.

        Gate and up then alternate in eights, which puts each pair of results in one thread.
        """
        self._layer, self._total = layer, total
        self.takes_fp8_rows = layer.up.dtype == FP8
        for matrix in layer.up.view(torch.uint8):
            matrix.copy_(matrix.view(2, -1, 8 * matrix.shape[1]).transpose(0, 1).reshape_as(matrix))

    @classmethod
    def of(cls, layer: ExpertWeights, total: int) -> Self | None:
        """Only on a GPU that the kernels were tuned for."""
        plain = layer.up_bias is None and layer.down_bias is None and not layer.weight_on_input
        dtypes, unit = FORMATS.get(type(layer.format), ((), 1))
        fits = (
            plain
            and backend_of(layer.up.device).capability == HOPPER
            and layer.activation == "silu"
            and layer.up.dtype in dtypes
            and layer.up.is_contiguous()
            and layer.down.is_contiguous()
            and all(size % unit == 0 for size in layer.down.shape[1:])
        )
        return cls(layer, total) if fits else None

    def __call__(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        pieces = zip(*(part.split(MAX_LANE_TOKENS) for part in (hidden, ids, weights)), strict=True)
        return torch.cat([self.bind(*piece)() for piece in pieces])

    def bind(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> Callable[[], torch.Tensor]:
        rows = [part.contiguous() for part in (hidden, ids.int(), weights.float())]
        rows.append(torch.zeros_like(rows[0]))
        batch = _shared_batch(
            len(self._layer.up), hidden.shape[1], ids.shape[1], hidden.dtype, hidden.device
        )
        table = batch.table_for([rows])

        def call() -> torch.Tensor:
            batch.table = table
            self.serve(batch, len(hidden))
            return rows[-1]

        return call

    def serve(self, batch: Batch, tokens: int) -> None:
        layer, top_k = self._layer, batch.top_k
        _, size, width = layer.down.shape
        fp8, picks = layer.up.dtype == FP8, tokens * top_k / self._total
        active = _scratch_rows(batch, "active", fp8, top_k, width)
        parts = batch.scratch("parts", batch.dtype, top_k, size)

        batch.route(tokens)
        if fp8:
            x, groups = _scratch_rows(batch, "rows", fp8, size), size // GROUP.value
            quantise_rows[(tokens,)](
                batch.records, batch.hidden, *x, groups, triton.next_power_of_2(groups),
                **batch.early,
            )  # fmt: skip
        else:
            x = batch.hidden, None
            batch.gather(tokens, only_far=True)

        if picks > (LARGE_FP8 if fp8 else LARGE_WIDE) and fused_large.fits(layer):
            fused_large.multiply(batch, layer, x, active, parts)
        else:
            tiles = choose_tiles(picks, FP8_TILES if fp8 else WIDE)
            fused_small.multiply(batch, layer, x, active, parts, tokens, tiles)
        batch.answer(parts[:tokens])
