"""The rules of `policy.py` as kernels of one program each, fit for graph capture.

Several warps may load a value that only one of them stores. So a barrier stands between each load
and the store that replaces it, as well as between a store and the loads that follow.
"""

import torch
import triton
import triton.language as tl

from afdserve import placement
from afdserve.attention.resident import state as constants
from afdserve.attention.resident.state import CacheState
from afdserve.backends import backend_of
from afdserve.backends.cuda.early_launch import after_previous

PLACE_BITS = tl.constexpr(placement.PLACE_BITS)
NOBODY = tl.constexpr(placement.NOBODY)
PLACE_MASK = tl.constexpr(constants.PLACE_MASK)
FIRST_SLOT = tl.constexpr(constants.FIRST_SLOT)
FULL_SCORE = tl.constexpr(constants.FULL_SCORE)
CLEAR_LEAD = tl.constexpr(constants.CLEAR_LEAD)
DECODE_SHIFT = tl.constexpr(constants.DECODE_SHIFT)
PREFILL_SHIFT = tl.constexpr(constants.PREFILL_SHIFT)
PREFILL_PICKS = tl.constexpr(constants.PREFILL_PICKS)
COUNT_SHIFT = tl.constexpr(placement.PLACE_BITS + constants.FULL_SCORE.bit_length())
IN_USE = tl.constexpr(constants.FULL_SCORE + 1)
"""In place of its score, for a slot that cannot be a victim."""


@triton.jit
def _ranks(wanted, counts, scores, BLOCK_E: tl.constexpr):  # type: ignore[no-untyped-def]
    """Keys that order experts by picks, then score, then lowest number. -1 if not wanted."""
    keys = counts.to(tl.int64) << COUNT_SHIFT | scores.to(tl.int64) << PLACE_BITS
    return tl.where(wanted, keys | (PLACE_MASK - tl.arange(0, BLOCK_E)), -1)


@triton.jit
def _admit(  # type: ignore[no-untyped-def]
    owners, shard_owners, holders, copies, first, ranks, slot_scores, most,
    link, cores, fetch_ns, send_ns, pick_ns, BLOCK_E: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    """Give slots to at most `most` experts by rank, as far as `Policy._fetch_count` would.

    Returns how many, their picks, and their slots in the order of `copies`.
    """
    position, slots = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_S)
    entries = tl.zeros([BLOCK_E], tl.int32)
    admitted, picks, going = most * 0, link * 0, most > 0
    while going:
        rank = tl.max(ranks)
        lowest, slot = tl.min(slot_scores, axis=0, return_indices=True)
        on_cores = send_ns + pick_ns * (rank >> COUNT_SHIFT)
        lead = (rank >> PLACE_BITS & (2 * FULL_SCORE - 1)) - lowest
        going = (2 * link + fetch_ns <= 2 * cores - on_cores) | (lead >= CLEAR_LEAD)
        going &= lowest < IN_USE
        if going:
            expert = PLACE_MASK - (rank & PLACE_MASK).to(tl.int32)
            entries = tl.where(position == admitted, expert << PLACE_BITS | slot, entries)
            ranks = tl.where(ranks == rank, -1, ranks)
            slot_scores = tl.where(slots == slot, IN_USE, slot_scores)
            link, cores = link + fetch_ns, cores - on_cores
            admitted, picks = admitted + 1, picks + (rank >> COUNT_SHIFT)
            going = admitted < most

    listed, experts, taken = position < admitted, entries >> PLACE_BITS, entries & PLACE_MASK
    victims = tl.load(holders + taken, listed, other=0)
    restored = tl.load(shard_owners + victims, listed)
    tl.debug_barrier()
    tl.store(owners + victims, restored, listed)
    tl.store(owners + first + experts, taken + FIRST_SLOT, listed)
    tl.store(holders + taken, first + experts, listed)
    tl.store(copies + 1 + position, entries, listed)
    return admitted, picks, taken


@triton.jit(do_not_specialize=["layer", "rows"])
def _plan(  # type: ignore[no-untyped-def]
    ids, real_tokens, last_counts, totals, reported, arrived, depth, fetches,
    owners, shard_owners, holders, scores, staged, costs, layer, rows,
    K: tl.constexpr, ADAPTS: tl.constexpr, BLOCK_IDS: tl.constexpr, EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_S: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    after_previous(EARLY)
    experts, first, kind = tl.arange(0, BLOCK_E), layer * EXPERTS, tl.arange(0, 4)
    exists = experts < EXPERTS
    tokens = tl.minimum(tl.maximum(tl.load(real_tokens), 0), rows)
    places = tl.load(owners + first + experts, exists, other=0) - FIRST_SLOT
    before = tl.load(totals + kind, kind < 3)
    counts = tl.zeros([BLOCK_E], tl.int32)
    for start in range(0, tokens * K, BLOCK_IDS):
        at = start + tl.arange(0, BLOCK_IDS)
        chosen = tl.load(ids + at, at < tokens * K, other=-1)
        valid = (chosen >= 0) & (chosen < EXPERTS)
        counts += tl.histogram(tl.where(valid, chosen, 0), BLOCK_E, mask=valid)
    counts = tl.where(places + FIRST_SLOT == NOBODY, 0, counts)
    resident = tl.sum(tl.where(places >= 0, counts, 0)).to(tl.int64)
    sent, fetched = tl.sum(counts) - resident, resident * 0

    if ADAPTS:
        fetch_ns, send_ns, pick_ns = tl.load(costs), tl.load(costs + 1), tl.load(costs + 2)
        score = tl.load(scores + first + experts, exists, other=0)
        gap = tl.minimum(counts, tokens) * (FULL_SCORE // tl.maximum(tokens, 1)) - score
        score += gap >> tl.where(tokens * K >= PREFILL_PICKS * EXPERTS, PREFILL_SHIFT, DECODE_SHIFT)
        order = tl.load(staged + places, places >= 0, other=0)
        tl.debug_barrier()
        tl.store(scores + first + experts, score, exists & (tokens > 0))
        tl.store(last_counts + experts, counts, exists)
        link = resident * 0
        if tl.max(order) > 0:
            # Copies arrive meanwhile. An atomic is read once, so all warps get the same value.
            complete = tl.atomic_or(arrived + layer, 0, sem="relaxed")
            tl.store(staged + places, 0, order > 0)
            tl.store(depth, complete + complete // 4 + 1)
            link += tl.sum((order > complete).to(tl.int64)) * fetch_ns
            fetched += tl.sum(tl.where(order > 0, counts, 0))
            resident -= fetched

        admitted = tokens * 0
        if sent > 0:
            tl.debug_barrier()
            slots, missing = tl.arange(0, BLOCK_S), (places < 0) & (counts > 0)
            held = tl.load(holders + slots, slots < SLOTS, other=0)
            here = (held >= first) & (held < first + EXPERTS)
            in_use = tl.load(last_counts + held - first, here, other=0) > 0
            in_use |= tl.load(staged + slots, slots < SLOTS, other=1) > 0
            misses = tl.sum(missing.to(tl.int32))
            admitted, picks, _ = _admit(
                owners, shard_owners, holders, fetches, first,
                _ranks(missing, counts, score, BLOCK_E),
                tl.where(in_use, IN_USE, tl.load(scores + held)), misses,
                link, misses.to(tl.int64) * send_ns + sent * pick_ns, fetch_ns, send_ns, pick_ns,
                BLOCK_E, BLOCK_S,
            )  # fmt: skip
            sent, fetched = sent - picks, fetched + picks
        tl.store(fetches, admitted)

    after = before + tl.where(kind == 0, resident, tl.where(kind == 1, fetched, sent))
    tl.debug_barrier()
    tl.store(totals + kind, after, kind < 3)
    tl.store(reported + kind, after, kind < 3)


@triton.jit(do_not_specialize=["layer"])
def _stage(  # type: ignore[no-untyped-def]
    arrived, depth, copies, owners, shard_owners, holders, scores, staged, layer,
    MOST: tl.constexpr, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_S: tl.constexpr,
):  # fmt: skip
    experts, slots, first = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_S), layer * EXPERTS
    entries = tl.load(owners + first + experts, experts < EXPERTS, other=NOBODY)
    missing = (entries != NOBODY) & (entries < FIRST_SLOT)
    score = tl.load(scores + first + experts, missing, other=0)
    held = tl.load(holders + slots, slots < SLOTS, other=0)
    in_use = (held >= first - EXPERTS) & (held < first + EXPERTS)
    in_use |= tl.load(staged + slots, slots < SLOTS, other=1) > 0
    most = tl.minimum(tl.minimum(tl.load(depth), MOST), tl.sum(missing.to(tl.int32)))
    no_cost = most.to(tl.int64) * 0
    admitted, _, taken = _admit(
        owners, shard_owners, holders, copies, first, _ranks(missing, score * 0, score, BLOCK_E),
        tl.where(in_use, IN_USE, tl.load(scores + held)), most,
        no_cost, no_cost, no_cost, no_cost, no_cost, BLOCK_E, BLOCK_S,
    )  # fmt: skip
    tl.store(staged + taken, experts + 1, experts < admitted)
    tl.store(copies, admitted)
    tl.store(arrived + layer, 0)


class KernelPolicy:
    """Has the methods of `Policy`. They queue a kernel on the current stream, and do not wait."""

    def __init__(self, state: CacheState, reported: torch.Tensor) -> None:
        """`reported` is like the state's `totals`, in pinned host memory, and follows them."""
        self._state, self._reported = state, reported
        self._last_counts = state.owners.new_zeros(state.experts)
        self._tables = state.owners, state.shard_owners, state.holders, state.scores, state.staged
        block_e, block_s = (
            max(triton.next_power_of_2(n), 32) for n in (state.experts, state.slots)
        )
        self._sizes = state.experts, state.slots, block_e, block_s
        self._warps = min(max(block_s // 512, 4), 16) if state.adapts else 4
        self._early = backend_of(state.owners.device).early_launch

    def plan(self, layer: int, ids: torch.Tensor, real_tokens: torch.Tensor) -> None:
        state = self._state
        block, warps = (256, self._warps) if ids.numel() <= 1024 else (4096, 16)
        _plan[(1,)](
            ids, real_tokens, self._last_counts, state.totals, self._reported, state.arrived,
            state.depth, state.fetches, *self._tables, state.costs, layer, len(ids),
            ids.shape[1], state.adapts, block, *self._sizes, num_warps=warps, **self._early,
        )  # fmt: skip

    def stage(self, layer: int, copies: torch.Tensor) -> None:
        state = self._state
        _stage[(1,)](
            state.arrived, state.depth, copies, *self._tables, layer, state.most_staged,
            *self._sizes, num_warps=self._warps,
        )  # fmt: skip
