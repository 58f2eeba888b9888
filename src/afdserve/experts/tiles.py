"""How the fused expert kernels divide their work, by how many tokens an expert can expect."""

from typing import NamedTuple


class Tile(NamedTuple):
    picks: int
    few: int
    lines: int
    step: int
    warps: int
    stages: int
    keep: int = 0
    programs: int = 0
    ahead: float = 0


def choose_tiles(picks_per_expert: float, *, fp8: bool) -> tuple[Tile, Tile]:
    if picks_per_expert <= 8:
        tile = Tile(16, 16, 64, 128, 4, 3)
    else:
        tile = Tile(64, 32, 128, 128, 4, 4) if fp8 else Tile(64, 32, 128, 64, 4, 3)
    return tile, tile
