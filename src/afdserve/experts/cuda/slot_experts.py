"""Experts that lie in the slots of a cache, plain or packed, on any GPU from Ampere on."""

import torch
import triton

from afdserve.backends import backend_of
from afdserve.experts.cuda.card import Card
from afdserve.experts.cuda.packed_kernels import arguments_for
from afdserve.experts.cuda.slot_kernels import (
    FIELDS,
    SUM_COLUMNS,
    group_picks,
    multiply,
    reorder_rows,
    sum_picks,
)
from afdserve.experts.cuda.tiles import PACKED, WIDE, Tile, choose_tiles
from afdserve.experts.formats import DOWN, UP, Packed
from afdserve.experts.reference import UNGATED, ExpertWeights


class SlotExperts:
    """Computes `reference_experts` in bfloat16 or float16, with sums in float32 in a fixed order.

    A call only queues kernels, so a graph can hold it. It keeps nothing between calls.
    """

    def __init__(self, slots: ExpertWeights, first: int, card: Card) -> None:
        """`slots` is read in place. The entry `first + n` names slot n, and lower ones no slot."""
        self._slots, self._first, self._card = slots, first, card
        self._early = backend_of(slots.up.device).early_launch
        self._tiles, self._packed = WIDE, [(None, None)] * 2
        self._orders: list[torch.Tensor | None] = [None, None]
        if isinstance(slots.format, Packed):
            self._orders = [packing.order for packing in slots.format.packings]
            self._tiles, self._packed = PACKED, list(map(arguments_for, slots.format.packings))

    def __call__(
        self,
        hidden: torch.Tensor,
        picks: torch.Tensor,
        weights: torch.Tensor,
        entries: torch.Tensor,
        tiles: tuple[Tile, Tile] | None = None,
    ) -> torch.Tensor:
        """A new tensor like `hidden` [tokens, hidden_size], which has plain slots' dtype.

        `entries` is int32 [experts], with each of the layer's experts' entry. `picks` (int32) and
        `weights` (float32) are [tokens, top_k], and a pick that names a slot must be in `entries`.
        All are contiguous. `tiles` replaces the choice for the two products.
        """
        slots, (tokens, top_k), experts = self._slots, picks.shape, len(entries)
        total, (size, width) = tokens * top_k, slots.sizes
        out = torch.empty_like(hidden)
        if not tokens:
            return out
        groups, order = picks.new_empty(experts, FIELDS.value), picks.new_empty(total)
        active, parts = hidden.new_empty(total, width), hidden.new_empty(total, size)
        up, down = map(self._card.fit, tiles or choose_tiles(total / experts, self._tiles))
        lines = width if slots.activation == UNGATED else 2 * width
        on_input, on_output = (weights, None) if slots.weight_on_input else (None, weights)

        block, warps = (256, 2) if total <= 1024 else (4096, 16)
        group_picks[(experts,)](
            picks, entries, groups, order, total, self._first, block, num_warps=warps,
            **self._early,
        )  # fmt: skip
        matrices = (slots.up, slots.up_bias), (slots.down, slots.down_bias)
        for which, tile, activation, rows, shared, results in (
            (UP, up, slots.activation, hidden, top_k, (on_input, active)),
            (DOWN, down, None, active, 1, (None, parts)),
        ):
            height, depth = ((lines, size), (size, width))[which]
            if (orders := self._orders[which]) is not None:
                spare = (parts, active)[which]
                reorder_rows[(total,)](
                    rows, picks, orders, spare, self._first, shared, depth,
                    triton.next_power_of_2(depth), num_warps=8, **self._early,
                )  # fmt: skip
                rows, shared = spare, 1
            tile = tile.for_depth(depth)
            items = min(total, experts + total // tile.picks) * triton.cdiv(height, tile.lines)
            multiply[(min(items, tile.waves * self._card.multiprocessors or items),)](
                *matrices[which], rows, *results, groups, order, experts,
                triton.next_power_of_2(experts), height, depth, shared, activation, tile.picks,
                tile.few, tile.lines, tile.step, tile.stages, "evict_last" if tile.keep else "",
                *self._packed[which],
                num_warps=tile.warps, num_stages=tile.stages, **self._early,
            )  # fmt: skip
        sum_picks[(tokens, triton.cdiv(size, SUM_COLUMNS.value))](
            parts, picks, on_output, out, self._first, size, top_k, **self._early
        )
        return out
