"""A state machine over the real lane, failover and executor: no token comes from a stale answer.

No thread runs. Hypothesis chooses the order in which each side takes its next small step.
"""

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from afdserve.attention.failover import Failover, Replica
from afdserve.attention.watchdog import Watchdog
from afdserve.backends.cpu import host
from afdserve.config import ConnectorSettings
from afdserve.exchange.control.messages import Identity
from afdserve.exchange.lane import layout
from afdserve.exchange.lane.base import LaneContext, Routed
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.host import HostLane
from afdserve.exchange.lane.layout import NO_SLOT, LaneMemory
from afdserve.exchange.lane.remote import RankContext
from afdserve.exchange.transports.local.descriptors import describe
from afdserve.exchange.transports.local.ffn_end import MappedLane
from afdserve.ffn.executor import EagerExecutor
from afdserve.placement import Placement

HELD = [(3, 0, 2), (1,)]
IDENTITY = Identity("exact", "float32", None, 2, 4, 2, ("a", "b"))
SLOTS, LANES, CAPACITY = 3, 2, 2
slots, shards = st.integers(0, SLOTS - 1), st.integers(0, len(HELD) - 1)
lanes = st.integers(0, LANES - 1)
tokens = st.lists(
    st.tuples(*[st.integers(-1, IDENTITY.experts)] * 2), min_size=1, max_size=CAPACITY
)


def experts(layer, held):
    """Whole numbers, so that any other request's, layer's or expert's answer is unequal."""
    factors = torch.tensor([10.0**expert * (layer + 1) for expert in held] + [0])
    return lambda hidden, places, weights: hidden * (factors[places] * weights).sum(1)[:, None]


class WouldWait(Exception):
    pass


def would_wait():
    raise WouldWait


class Rank:
    """An FFN rank in one slot. For each lane it takes a request, computes it, then stamps it."""

    def __init__(self, slot, shard, shared):
        self.shard, self.linked = shard, True
        context = RankContext(IDENTITY, host(), shard, Doorbell(), ConnectorSettings())
        self.replica = Replica(shard, f"rank {slot}", 0, context.doorbell)
        offer, _ = describe(shared, slot)
        self.lanes = [
            MappedLane(context, n, x.memory, x.doorbell, offer) for n, x in enumerate(shared)
        ]
        layers = [experts(layer, HELD[shard]) for layer in range(len(IDENTITY.layers))]
        self.executor = EagerExecutor(layers, HELD[shard], host().device)
        self.taken, self.computed = {}, set()

    def step(self, number):
        if (request := self.taken.get(number)) is None:
            if request := self.lanes[number].take():
                self.taken[number] = request
        elif request.tokens and number not in self.computed:
            self.executor.start([request])
            self.computed.add(number)
        else:
            self.lanes[number].answered(self.taken.pop(number))
            self.computed.discard(number)

    def drain(self):
        for number in range(LANES):
            while number in self.taken:
                self.step(number)

    def die(self):
        for request in self.taken.values():
            request.rows.answer[: request.tokens, 0] = torch.nan  # It died as it wrote.


class Fencing(RuleBasedStateMachine):
    common = ()

    def __init__(self):
        super().__init__()
        self.memories = [
            LaneMemory.allocate(IDENTITY, CAPACITY, SLOTS, host(), self.common)
            for _ in range(LANES)
        ]
        self.failover, self.watchdog = Failover(self.memories), Watchdog(self.memories, len(HELD))
        owners = torch.tensor([Placement(IDENTITY.experts, HELD).table] * 2, dtype=torch.int32)
        context = LaneContext(
            IDENTITY, host(), CAPACITY, len(HELD), owners, would_wait, self.failover.ring
        )
        self.lanes = [HostLane(context, memory) for memory in self.memories]
        self.ranks, self.wanted, self.needs, self.serial = {}, {}, {}, 0

    def teardown(self):
        for memory in self.memories:
            memory.control.close()
            memory.payload.close()

    @initialize()
    def every_slot_is_served(self):
        for slot in range(SLOTS):
            self.join(slot, slot % len(HELD))

    def serving(self):
        return {slot: rank for slot, rank in self.ranks.items() if rank.linked}

    @rule(number=lanes, layer=st.integers(0, 1), ids=tokens, split=st.booleans())
    def dispatch(self, number, layer, ids, split):
        if number in self.wanted:
            self.serve_all(number)
        if number in self.wanted:
            return
        self.serial += 1
        ids = torch.tensor(ids, dtype=torch.int32)
        hidden = torch.arange(2.0 * len(ids)).view(-1, 2) + 4 * self.serial
        weights = torch.ones(ids.shape)
        self.lanes[number].dispatch(layer, Routed(hidden, ids, weights, split), range(len(ids)))
        known = torch.where((ids >= 0) & (ids < IDENTITY.experts), ids, IDENTITY.experts)
        self.wanted[number] = experts(layer, range(IDENTITY.experts))(hidden, known, weights)
        picked = set(ids.flatten().tolist())
        self.needs[number] = {shard for shard, held in enumerate(HELD) if picked & set(held)}

    def try_combine(self, number):
        out = torch.full_like(self.wanted[number], torch.nan)
        try:
            self.lanes[number].combine(out)
        except WouldWait:
            return False
        assert out.equal(self.wanted[number]), "a token came from a stale or missing answer"
        return True

    @rule(slot=slots, number=lanes, steps=st.integers(1, 3))
    def answer(self, slot, number, steps):
        """A rank that was given up goes on as well, which makes its answer late."""
        for _ in range(steps * (slot in self.ranks)):
            self.ranks[slot].step(number)

    @rule(slot=slots, steps=st.integers(0, 2))
    def give_up(self, slot, steps=0):
        """It froze part of the way through its requests."""
        if slot in self.serving():
            for number in [*range(LANES)] * steps:
                self.ranks[slot].step(number)
            self.ranks[slot].linked = False
            self.failover.remove(slot)

    @rule()
    def late_answers_arrive(self):
        for rank in self.ranks.values():
            if not rank.linked:
                rank.drain()

    @rule(slot=slots, steps=st.integers(1, 2), number=lanes, ids=tokens, split=st.booleans())
    def an_answer_comes_a_request_late(self, slot, steps, number, ids, split):
        """The single rules seldom fall into this order."""
        self.dispatch(number, 0, ids, split)
        self.give_up(slot, steps)
        self.dispatch(number, 0, ids, split)
        self.late_answers_arrive()

    @rule(slot=slots)
    def die(self, slot):
        self.give_up(slot)
        if rank := self.ranks.pop(slot, None):
            rank.die()

    def start_rank(self, slot, shard):
        return Rank(slot, shard, self.lanes)

    @rule(slot=slots, shard=shards)
    def join(self, slot, shard):
        """A rank that returns has finished its old work. Another takes a dead one's endpoint."""
        if slot in self.ranks and self.ranks[slot].shard == shard:
            self.give_up(slot)
            self.ranks[slot].drain()
        else:
            self.die(slot)
        self.ranks[slot] = self.start_rank(slot, shard)
        self.failover.add(slot, self.ranks[slot].replica)

    def serve_all(self, number):
        for rank in self.serving().values():
            for _ in range(5):  # Enough to finish an old request, and the current one.
                rank.step(number)
        if number in self.wanted and self.try_combine(number):
            del self.wanted[number]

    @precondition(lambda self: self.wanted)
    @rule()
    def a_request_waits_only_for_a_shard_that_it_needs_and_nobody_serves(self):
        for number in range(LANES):
            self.serve_all(number)
        served = {rank.shard for rank in self.serving().values()}
        stalled = {shard for shard, _ in self.watchdog.stalls(0.0)}
        assert not stalled & served
        assert all(self.needs[number] & stalled for number in self.wanted)

    @invariant()
    def whatever_would_be_combined_now_is_right(self):
        for number in self.wanted:
            self.try_combine(number)

    @invariant()
    def every_route_leads_to_a_serving_slot_of_its_shard(self):
        for shard in range(len(HELD)):
            own = {slot for slot, rank in self.serving().items() if rank.shard == shard}
            for memory in self.memories:
                assert all(memory.holds[slot] == shard for slot in own)
                assert {route[shard] for route in memory.route} <= (own or {NO_SLOT})


def explore(machine=Fencing, **more):
    limits = settings(stateful_step_count=40, suppress_health_check=list(HealthCheck), **more)
    run_state_machine_as_test(machine, settings=limits)


def test_no_token_comes_from_a_stale_or_missing_answer():
    explore(max_examples=100)


def stamps_are_compared_by_layer(patch):
    def answering_slot(memory, shard, request):
        for slot in range(memory.slots):
            stamp = memory.stamp[slot]
            alike = stamp and layout.layer_of(stamp) == layout.layer_of(request)
            if alike and memory.holds[slot] == shard:
                return slot
        return None

    patch.setattr(LaneMemory, "answering_slot", answering_slot)


def a_late_answer_is_stamped_with_the_current_request(patch):
    def mark_answered(memory, shard, slot, request):
        memory.stamp[slot] = memory.request[shard]

    patch.setattr(LaneMemory, "mark_answered", mark_answered)


def a_slot_keeps_its_stamp_when_it_changes_shard(patch):
    def add(failover, slot, replica, real=Failover.add):
        for lane in failover._lanes:
            lane.holds[slot] = replica.shard
        real(failover, slot, replica)

    patch.setattr(Failover, "add", add)


@pytest.mark.parametrize(
    "plant",
    [
        stamps_are_compared_by_layer,
        pytest.param(a_late_answer_is_stamped_with_the_current_request, marks=pytest.mark.slow),
        pytest.param(a_slot_keeps_its_stamp_when_it_changes_shard, marks=pytest.mark.slow),
    ],
)
def test_a_planted_fencing_bug_is_found(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="stale or missing answer"):
        explore(max_examples=2000, phases=[Phase.generate], report_multiple_bugs=False)
