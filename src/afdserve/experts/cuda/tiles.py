"""How the fused expert kernels divide their work, by how many tokens an expert can expect.

The tables come from a search on an H100 at Qwen3-30B-A3B's shape, over uniform and skewed routing.
"""

from math import ceil, inf
from typing import NamedTuple


class Tile(NamedTuple):
    picks: int
    few: int
    """An expert's last tile is this narrow, if what is left of its picks fits."""
    lines: int
    step: int
    warps: int
    stages: int
    keep: bool = False
    """Whether to ask the cache to keep the results, so that the weights do not push them out."""
    waves: int = 0
    """Programs for each multiprocessor, which then loop. With 0 each tile gets its own."""

    def for_depth(self, depth: int) -> "Tile":
        """With more stages than steps, Triton 3.6 can make a race of a product on Hopper."""
        return self._replace(stages=min(self.stages, ceil(depth / self.step)))


def _both(tile: Tile) -> tuple[Tile, Tile]:
    return tile, tile


# The most picks an expert, and the tiles of the first and second product. Each bound is at least
# twice the last, so warming up at every power of two compiles them all.
WIDE = {
    0.25: _both(Tile(16, 16, 64, 128, 4, 4, keep=True)),
    8: _both(Tile(16, 16, 64, 128, 4, 3, keep=True)),
    16: (Tile(32, 32, 64, 64, 4, 5, keep=True), Tile(64, 32, 128, 64, 4, 3)),
    32: (Tile(128, 64, 128, 64, 4, 3, keep=True, waves=4), Tile(64, 32, 128, 64, 4, 4)),
    64: (Tile(128, 64, 128, 64, 8, 3, keep=True, waves=2), Tile(128, 64, 128, 64, 4, 3)),
    inf: (Tile(128, 64, 256, 64, 8, 4), Tile(128, 64, 256, 64, 8, 4, waves=4)),
}
FP8 = {
    0.25: _both(Tile(16, 16, 64, 128, 4, 5, keep=True)),
    8: _both(Tile(16, 16, 64, 128, 4, 3, keep=True)),
    16: (Tile(32, 16, 128, 128, 4, 3, keep=True), Tile(32, 16, 128, 128, 4, 3)),
    64: (Tile(64, 32, 128, 128, 4, 4, keep=True), Tile(64, 32, 128, 128, 4, 4, waves=4)),
    inf: (Tile(64, 32, 128, 128, 4, 4), Tile(64, 16, 128, 128, 4, 4, waves=2)),
}
LARGE_WIDE, LARGE_FP8 = 128, 7
"""With more picks an expert, `fused_large` takes over. At 128 in 16 bits, wide experts lost."""
LARGE_TILE = 288
"""The most picks of an expert that it multiplies at once."""
# Not searched. Each weight is unpacked once for each tile of picks, so those are large early.
PACKED = {
    8: _both(Tile(16, 16, 64, 128, 4, 3, keep=True)),
    16: _both(Tile(32, 16, 64, 128, 4, 3, keep=True)),
    32: _both(Tile(64, 32, 128, 64, 4, 3, keep=True)),
    inf: _both(Tile(128, 64, 128, 64, 8, 3)),
}


def choose_tiles(
    picks_per_expert: float, table: dict[float, tuple[Tile, Tile]]
) -> tuple[Tile, Tile]:
    return next(tiles for most, tiles in table.items() if picks_per_expert <= most)
