"""How the fused expert kernels divide their work, by how many tokens an expert can expect."""

from typing import NamedTuple


class Tile(NamedTuple):
    picks: int
    lines: int
    step: int
    warps: int
    stages: int
    tma: bool = False
    programs: int = 0
    ahead: int = 0


def choose_tiles(picks_per_expert: float, *, fp8: bool) -> tuple[Tile, Tile]:
    picks = 16 if picks_per_expert <= 8 else 64
    tile = Tile(picks, 64 if picks == 16 else 128, 128, 4, 4)
    return tile, tile
