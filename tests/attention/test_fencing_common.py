"""The state machine of test_fencing.py, with slots whose answers share their memory."""

import contextlib

import pytest
import torch
from hypothesis import Phase
from hypothesis.stateful import rule

from afdserve.attention.failover import Replica
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.transports.network.carried_lane import Destination, SocketLane
from afdserve.exchange.transports.network.claims import Claims
from afdserve.exchange.transports.network.payload import LanePayload
from afdserve.placement import entry
from tests.attention.test_fencing import (
    HELD,
    IDENTITY,
    LANES,
    Fencing,
    experts,
    explore,
    lanes,
    slots,
    tokens,
)


class FarRank:
    """Both ends of a link, and its channel. An answer arrives as noise, and then as itself."""

    def __init__(self, slot, shard, shared, claims):
        self.shard, self.linked, self.is_closed = shard, True, False
        self.replica = Replica(shard, f"rank {slot}", 0, Doorbell())
        to = Destination(self, slot, shard, False, claims)
        self.lanes = [
            SocketLane(number, x.memory, x.doorbell, to, LanePayload(x.memory, slot))
            for number, x in enumerate(shared)
        ]
        self.arriving = {}

    def send(self, header, rows):
        hidden = torch.frombuffer(bytearray().join(rows), dtype=torch.float32)
        routing = torch.frombuffer(bytearray(header.routing), dtype=torch.int32)
        picks, weights = routing.view(2, header.tokens, IDENTITY.top_k)
        places, count = picks - entry(self.shard), len(HELD[self.shard])
        places[(places < 0) | (places > count)] = count
        layer = experts(header.layer, HELD[self.shard])
        answer = layer(hidden.view(header.tokens, -1), places, weights.view(torch.float32))
        self.arriving[header.lane] = [answer, torch.full_like(answer, torch.nan)]

    def step(self, number):
        lane = self.lanes[number]
        if self.is_closed:
            return
        if number not in self.arriving:
            lane.advance()
            return
        data = self.arriving[number].pop().numpy().tobytes()
        for part in lane.room():
            part[:], data = data[: len(part)], data[len(part) :]
        if not self.arriving[number]:
            del self.arriving[number]
            lane.answered()

    def drain(self):
        for number in [*self.arriving] * 2:
            if number in self.arriving:
                self.step(number)
        self.die()

    def die(self):
        self.is_closed = True


class CommonFencing(Fencing):
    common = (0, 1, 2)

    def __init__(self):
        super().__init__()
        self.claims = [Claims() for _ in range(LANES)]

    def start_rank(self, slot, shard):
        if slot in self.common:
            return FarRank(slot, shard, self.lanes, self.claims)
        return super().start_rank(slot, shard)

    @rule(slot=slots, number=lanes, first=tokens, second=tokens)
    def the_lane_moves_on_without_a_frozen_rank(self, slot, number, first, second):
        """Single steps would seldom get this far."""
        self.dispatch(number, 0, first, False)
        self.give_up(slot, steps=1)
        self.dispatch(number, 1, second, False)
        for other in self.serving():
            self.answer(other, number, steps=3)
        self.late_answers_arrive()

    def serve_all(self, number):
        """If that takes more, the links that were given up are closed, and the others ask again."""
        super().serve_all(number)
        if number in self.wanted:
            for slot, rank in self.ranks.items():
                if slot in self.common and not rank.linked:
                    rank.die()
            super().serve_all(number)


class MixedFencing(CommonFencing):
    """A replica that maps the lane lets it move on while a common answer is still to come."""

    common = (0, 1)


@pytest.mark.parametrize("machine", [CommonFencing, MixedFencing])
def test_no_late_answer_spoils_a_common_one(machine):
    explore(machine, max_examples=25)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [CommonFencing, MixedFencing])
def test_nor_in_a_longer_search(machine):
    explore(machine, max_examples=500)


def a_link_that_is_still_open_is_not_waited_for(patch):
    patch.setattr(SocketLane, "may_write", False)
    patch.setattr(Claims, "ending", lambda *_: contextlib.nullcontext())


def an_answered_request_is_sent_again(patch):
    def take(claims, memory, *arguments, real=Claims.take):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(memory, "awaits", lambda *_: True)
            return real(claims, memory, *arguments)

    patch.setattr(Claims, "take", take)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "plant"),
    [
        (MixedFencing, a_link_that_is_still_open_is_not_waited_for),
        (CommonFencing, an_answered_request_is_sent_again),
    ],
)
def test_a_planted_bug_is_found(machine, plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="stale or missing answer"):
        explore(machine, max_examples=3000, phases=[Phase.generate], report_multiple_bugs=False)
