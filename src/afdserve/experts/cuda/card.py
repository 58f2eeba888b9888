"""A GPU's limits, and tiles that keep within them."""

from typing import Any, NamedTuple

import torch

from afdserve.experts.cuda.tiles import Tile

SPARE_BYTES = 2048
"""Of shared memory, for what the compiler keeps there beside a product's operands."""


class Card(NamedTuple):
    shared_bytes: int
    """The most shared memory that one program can have."""
    multiprocessors: int

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        properties: Any = torch.cuda.get_device_properties(device)  # The stubs lack a field.
        return cls(properties.shared_memory_per_block_optin, properties.multi_processor_count)

    def fit(self, tile: Tile) -> Tile:
        """`tile`, with fewer stages and then fewer lines until its 16-bit operands fit."""
        room = self.shared_bytes - SPARE_BYTES
        while 2 * tile.stages * (tile.lines + tile.picks) * tile.step > room:
            if tile.stages > 3 or tile.lines <= 64:
                tile = tile._replace(stages=tile.stages - 1)
            else:
                tile = tile._replace(lines=tile.lines // 2)
        return tile
