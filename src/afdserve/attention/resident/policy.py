"""The cache policy, written for reading. `policy_kernels.py` makes the same decisions on a GPU.

- An expert's score is a moving average of the share of tokens that pick it. It moves only when
  its own layer runs. Recency would always evict the layers that come next.
- Missing experts are fetched, those with the most picks first, until the link has as much work
  as the cores. The rest are sent, unless one's score is far above its victim's: a layer's only
  miss would otherwise be sent for ever.
- A fetch replaces the resident with the lowest score, of any layer. A newcomer that is seldom
  picked is thus the next victim: a step that needs more than fits reuses the same few slots.
- A prefill hardly moves the scores, so its experts pass through those slots too.
- In a prefill the link would stand idle from one layer's fetch to the next layer's router. So some
  of the next layer's missing experts are staged: as many as last had time to arrive, and a few.
"""

import numpy as np
import torch

from afdserve.attention.resident.state import (
    CLEAR_LEAD,
    DECODE_SHIFT,
    FIRST_SLOT,
    FULL_SCORE,
    PREFILL_PICKS,
    PREFILL_SHIFT,
    CacheState,
)
from afdserve.placement import NOBODY, PLACE_BITS


class Policy:
    """Works in place on a `CacheState` in host memory."""

    def __init__(self, state: CacheState) -> None:
        self._state = state
        self._owners, self._shard_owners = state.owners.numpy(), state.shard_owners.numpy()
        self._scores, self._holders = state.scores.numpy(), state.holders.numpy()
        self._staged = state.staged.numpy()

    def plan(self, layer: int, ids: torch.Tensor, real_tokens: torch.Tensor) -> None:
        """As `ResidentCache.plan`. The copies to make are left in the state's `fetches`."""
        state, chosen = self._state, ids.numpy()[: max(int(real_tokens), 0)]
        valid = chosen[(chosen >= 0) & (chosen < state.experts)]
        counts = np.bincount(valid, minlength=state.experts)
        counts[self._owners[layer] == NOBODY] = 0
        resident = self._owners[layer] >= FIRST_SLOT
        fetched = np.zeros_like(resident)
        if state.adapts:
            self._update_scores(layer, counts, *chosen.shape)
            fetched, in_flight = self._take_staged(layer)
            missing = np.flatnonzero((counts > 0) & ~resident)
            missing = missing[np.lexsort((-self._scores[layer, missing], -counts[missing]))]
            in_use = np.isin(self._holders, layer * state.experts + np.flatnonzero(counts))
            slots, scores = self._victims(in_use), self._scores[layer, missing]
            count = self._fetch_count(counts[missing], scores, slots, in_flight)
            self._admit(layer, missing[:count], slots[:count], state.fetches)
            fetched[missing[:count]] = True
        kinds = resident & ~fetched, fetched, ~resident & ~fetched
        state.totals += torch.tensor([counts[kind].sum() for kind in kinds])

    def stage(self, layer: int, copies: torch.Tensor) -> None:
        """Admit experts of `layer` while the one before it runs, and list them in `copies`.

        Neither layer loses a resident. The new ones stay until `layer` has been planned.
        """
        state = self._state
        entries = self._owners[layer]
        missing = np.flatnonzero((entries != NOBODY) & (entries < FIRST_SLOT))
        missing = missing[np.argsort(-self._scores[layer, missing], kind="stable")]
        slots = self._victims(np.isin(self._holders // state.experts, (layer - 1, layer)))
        count = min(int(state.depth), state.most_staged, len(missing), len(slots))
        self._admit(layer, missing[:count], slots[:count], copies)
        self._staged[slots[:count]] = 1 + np.arange(count)
        state.arrived[layer] = 0

    def _update_scores(self, layer: int, counts: np.ndarray, tokens: int, top_k: int) -> None:
        if tokens:
            is_prefill = tokens * top_k >= PREFILL_PICKS * self._state.experts
            gap = np.minimum(counts, tokens) * (FULL_SCORE // tokens) - self._scores[layer]
            self._scores[layer] += gap >> (PREFILL_SHIFT if is_prefill else DECODE_SHIFT)

    def _take_staged(self, layer: int) -> tuple[np.ndarray, int]:
        """Which of the layer's experts were staged, and how many of those have yet to arrive."""
        state = self._state
        slots = np.flatnonzero((self._staged > 0) & (self._holders // state.experts == layer))
        arrived = int(state.arrived[layer])
        in_flight = int((self._staged[slots] > arrived).sum())
        if len(slots):
            state.depth[0] = arrived + arrived // 4 + 1
        self._staged[slots] = 0
        return np.isin(self._owners[layer], FIRST_SLOT + slots), in_flight

    def _victims(self, in_use: np.ndarray) -> np.ndarray:
        """The slots that may be taken, from the lowest score up."""
        free = np.flatnonzero(~in_use & (self._staged == 0))
        return free[np.argsort(self._scores.flat[self._holders[free]], kind="stable")]

    def _fetch_count(
        self, counts: np.ndarray, scores: np.ndarray, slots: np.ndarray, in_flight: int
    ) -> int:
        """How many to fetch into `slots` of the missing experts, which have `counts` picks."""
        fetch, send, pick = self._state.costs.tolist()
        on_cores = send + pick * counts
        link, cores = fetch * in_flight, on_cores.sum()
        for position, (own, score, slot) in enumerate(zip(on_cores, scores, slots, strict=False)):
            link_is_halfway_first = 2 * link + fetch <= 2 * cores - own
            lead = score - self._scores.flat[self._holders[slot]]
            if not link_is_halfway_first and lead < CLEAR_LEAD:
                return position
            link, cores = link + fetch, cores - own
        return min(len(counts), len(slots))

    def _admit(
        self, layer: int, experts: np.ndarray, slots: np.ndarray, copies: torch.Tensor
    ) -> None:
        victims = self._holders[slots]
        self._owners.flat[victims] = self._shard_owners.flat[victims]
        self._owners[layer, experts] = FIRST_SLOT + slots
        self._holders[slots] = layer * self._state.experts + experts
        copies.numpy()[: 1 + len(slots)] = [len(slots), *(experts << PLACE_BITS | slots)]
