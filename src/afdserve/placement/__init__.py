"""Who computes a pick, which is one token's choice of one expert.

Dispatch looks each pick up in the owner table once, and writes the entry into the lane. An entry
is `owner << PLACE_BITS | place`: the shard that computes the pick, and the expert's index among
those that the shard holds. Transports, FFN ranks and combine read that entry, never the id.
"""

from collections.abc import Sequence
from typing import Any

from afdserve.config import MAX_FFN_RANKS
from afdserve.errors import ConfigError

PLACE_BITS = 16
RESIDENT = MAX_FFN_RANKS
"""The owner that stands for the attention rank itself. Its places are the slots of its cache."""
NOBODY = -1
"""The entry of a pick that adds nothing here: its id names no expert, or another
tensor-parallel rank answers for it."""


def entry(owner: int, place: int = 0) -> int:
    return owner << PLACE_BITS | place


def owner_of(entries: Any) -> Any:
    """Of one entry, or of each in an array or tensor. NOBODY's owner is NOBODY."""
    return entries >> PLACE_BITS


def shard_experts(shard: int, shards: int, experts: int) -> range:
    """The experts of every layer that an FFN rank loads. Shard sizes differ by at most one."""
    if shards > experts:
        raise ConfigError(
            f"{shards} FFN ranks are more than the model's {experts} experts. "
            f"Use at most {experts}, or add replicas with --ffn-replicas."
        )
    return range(shard * experts // shards, (shard + 1) * experts // shards)


def shard_of_rank(rank: int, shards: int) -> int:
    """Ranks beyond the first `shards` are replicas, in the same order."""
    return rank % shards


class Placement:
    """Which shard owns each expert, given what each one holds.

    Shards may be of any size and order. Of several that hold an expert, the first owns it.
    """

    def __init__(self, experts: int, held: Sequence[Sequence[int]]) -> None:
        self.held = [tuple(shard) for shard in held]
        entries: dict[int, int] = {}
        for shard, own in enumerate(self.held):
            for place, expert in enumerate(own):
                entries.setdefault(expert, entry(shard, place))
        if missing := [expert for expert in range(experts) if expert not in entries]:
            raise ConfigError(
                f"No shard holds expert {missing[0]} of {experts}. Give every FFN rank the same "
                "model and number of shards."
            )
        self.table = [entries[expert] for expert in range(experts)]
        """The owner table of one layer: an entry for each expert."""

    @property
    def shards(self) -> int:
        return len(self.held)

    def slice_of(self, rank: int, ranks: int) -> range:
        """The experts that a tensor-parallel rank answers for, where each keeps some resident."""
        return shard_experts(rank, ranks, len(self.table))

    def describe(self, shard: int) -> str:
        own = self.held[shard]
        if own and own == tuple(range(own[0], own[-1] + 1)):
            return f"shard {shard} (experts {own[0]} to {own[-1]})"
        return f"shard {shard} ({len(own)} experts)"
