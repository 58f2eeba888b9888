"""What the cache policy keeps between layers, and its constants. `policy.py` has the rules."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from afdserve.errors import ConfigError
from afdserve.experts import STAGED_SHARE
from afdserve.placement import NOBODY, PLACE_BITS, RESIDENT, entry

MAX_SLOTS = 1 << PLACE_BITS
PLACE_MASK = MAX_SLOTS - 1
FIRST_SLOT = entry(RESIDENT)
"""The owner table's entry for slot 0."""

FULL_SCORE = 1 << 22
"""The score of an expert that every token picks. Integers make all devices decide alike."""
CLEAR_LEAD = FULL_SCORE // 4
"""An expert whose score leads its victim's by this much is fetched even if sending is faster."""
DECODE_SHIFT = 4
"""A step moves a score by 2 ** -shift of the way to the expert's share of the step's tokens."""
PREFILL_SHIFT = 7
PREFILL_PICKS = 8
"""A step counts as a prefill from this many picks an expert, since it then needs most experts."""


@dataclass(frozen=True)
class Rates:
    """What a missing expert costs in seconds."""

    fetch_s: float
    """To copy one expert to the device. With `math.inf` nothing is ever fetched."""
    send_s: float
    """For the cores to read one expert."""
    pick_s: float
    """What each of that expert's picks adds on the cores."""

    def __post_init__(self) -> None:
        if not (self.fetch_s > 0 and self.send_s > 0 and self.pick_s >= 0):
            raise ConfigError(f"The cost of an expert must be positive, not {self}.")

    def nanoseconds(self) -> tuple[int, ...]:
        """The fields in their order, each small enough for an int32."""
        return tuple(round(min(s, 2.0) * 1e9) for s in (self.fetch_s, self.send_s, self.pick_s))


class PickCounts(NamedTuple):
    resident: int
    fetched: int
    """Picks of experts that were copied for this step, whether ahead of their layer or in it."""
    sent: int


def own_experts(owners: torch.Tensor) -> range:
    """Those whose picks this rank answers for. The rest are other tensor-parallel ranks'."""
    first, last = (owners[0] != NOBODY).nonzero()[[0, -1], 0].tolist()
    return range(first, last + 1)


class CacheState:
    """Tensors on the device of `owners`, int32 unless noted. None is ever reallocated.

    Experts are numbered `layer * experts + expert` where they are not indexed by layer. No slot
    is ever empty: at first each layer has an equal part of them, for its first own experts.
    """

    def __init__(self, owners: torch.Tensor, slots: int, rates: Rates) -> None:
        """Takes `owners` [layers, experts] over, and enters the first residents in it."""
        self.layers, self.experts = layers, experts = owners.shape
        self.own = own = own_experts(owners)
        self.slots = slots = min(slots, layers * len(own))
        if not 0 < slots <= MAX_SLOTS:
            raise ConfigError(f"Room for {slots} resident experts is outside 1 to {MAX_SLOTS}.")
        self.costs = owners.new_tensor(rates.nanoseconds())
        """The `Rates`, in nanoseconds."""
        self.adapts = slots < layers * len(own) and math.isfinite(rates.fetch_s)
        """Whether the residents can change."""
        self.most_staged = int(STAGED_SHARE * min(slots, len(own))) if self.adapts else 0
        self.first_slots = [
            range(layer * slots // layers, (layer + 1) * slots // layers) for layer in range(layers)
        ]
        """The slots that each layer starts with."""

        self.owners, self.shard_owners = owners, owners.clone()
        held = [
            layer * experts + expert
            for layer, part in enumerate(self.first_slots)
            for expert in own[: len(part)]
        ]
        self.holders = owners.new_tensor(held)
        """[slots]: the expert in each slot."""
        owners.view(-1)[self.holders] = owners.new_tensor(range(FIRST_SLOT, FIRST_SLOT + slots))
        self.scores = torch.zeros_like(owners)
        """[layers, experts]: a moving average of the share of tokens that pick the expert."""
        self.fetches = owners.new_zeros(1 + experts)
        """The last plan's copies: their number, then `expert << 16 | slot` for each."""
        self.staged = owners.new_zeros(slots)
        """For a slot that is filled ahead of its layer, the copy's position from 1. Else 0."""
        self.arrived = owners.new_zeros(layers)
        """How many of a layer's staged copies are complete. Whoever copies writes it."""
        self.depth = owners.new_ones(1)
        """How many experts to stage next."""
        self.totals = owners.new_zeros(len(PickCounts._fields), dtype=torch.int64)
        """int64: the `PickCounts` so far."""

    def set_rates(self, rates: Rates) -> None:
        """Outside any graph. It neither waits for the device, nor changes `adapts`."""
        self.costs.copy_(torch.tensor(rates.nanoseconds(), device="cpu").int(), non_blocking=True)

    def stages_after(self, layer: int, picks: int) -> bool:
        """Whether a step of so many picks a layer should stage experts of the next layer."""
        is_prefill = picks >= PREFILL_PICKS * self.experts
        return is_prefill and self.most_staged > 0 and layer + 1 < self.layers


def copies_in(listed: torch.Tensor) -> list[tuple[int, int]]:
    """The (expert, slot) pairs of a CPU tensor that is laid out like `CacheState.fetches`."""
    count, *entries = listed.tolist()
    return [(copy >> PLACE_BITS, copy & PLACE_MASK) for copy in entries[:count]]
