"""The owner table, and that everything downstream follows it."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from afdserve.errors import ConfigError
from afdserve.exchange.lane.base import Routed, look_up
from afdserve.placement import NOBODY, PLACE_BITS, Placement, owner_of
from tests import toy
from tests.toy import Deployment, assert_answers, eventually

TRANSPORTS = ["local", "network", "collective"]
UNEVEN = [(6, 0, 3, 1), (5,), (2, 4, 0)]
"""Out of order, of unequal sizes, and two hold expert 0."""


@given(st.lists(st.integers(0, 3), min_size=1, max_size=20), st.randoms())
def test_an_entry_names_a_shard_and_a_place_that_hold_the_expert(shard_of, draw):
    held = [[e for e, own in enumerate(shard_of) if own == shard] for shard in range(4)]
    for own in held:
        draw.shuffle(own)
    table = Placement(len(shard_of), held).table
    assert [held[owner_of(x)][x % (1 << PLACE_BITS)] for x in table] == list(range(len(shard_of)))


def test_an_id_that_is_no_expert_has_no_owner():
    table = torch.tensor(Placement(toy.EXPERTS, UNEVEN).table)
    picks = look_up(table, torch.tensor([5, -1, toy.EXPERTS, 2**30, -(2**31), 0]))
    assert owner_of(picks).tolist() == [1, NOBODY, NOBODY, NOBODY, NOBODY, 0]


def test_an_expert_that_no_shard_holds_is_named():
    with pytest.raises(ConfigError, match="No shard holds expert 2 of 4"):
        Placement(4, [(0, 1), (3,)])


@pytest.mark.parametrize("connector", TRANSPORTS)
def test_shards_of_any_experts_compute_each_pick_once(connector):
    with Deployment(connector=connector, num_ffn_ranks=3) as d:
        ranks = [d.ffn(rank, held=held) for rank, held in enumerate(UNEVEN)]
        assert_answers(d.attention(), 30)
        loads = [rank.report()[0]["expert_load"] for rank in ranks]
    counts = toy.batch(30)[1].flatten().bincount().tolist()
    assert loads[2].pop("0") == 0
    assert {int(e): n for load in loads for e, n in load.items()} == dict(enumerate(counts))


def test_a_replica_with_other_experts_is_refused():
    with Deployment(ffn_replicas=2) as d:
        d.ffn(0)
        exchange = d.attention()
        d.ffn(1, held=range(toy.EXPERTS)[::-1])
        eventually(lambda: exchange.links[1].refused)
        assert "other experts than the first rank of shard 0" in exchange.links[1].problem
        assert_answers(exchange, 5)


@pytest.mark.parametrize("connector", TRANSPORTS)
def test_a_shard_that_owns_no_pick_is_not_waited_for(connector):
    with Deployment(connector=connector, num_ffn_ranks=2, **{"async": True}) as d:
        computing, release = threading.Event(), threading.Event()
        ranks = d.ffn(0, before=lambda: (computing.set(), release.wait(90))), d.ffn(1)
        d.callback(release.set)
        exchange, blocking = d.attention(0), d.attention(1)
        blocking.lanes[0].dispatch(0, Routed(*toy.batch(9)), range(9))
        assert computing.wait(30)
        for seed in range(5):
            hidden, ids, weights = toy.batch(4, seed)
            ids[:] = torch.tensor([3, 5, -1])
            answer = exchange.compute(0, hidden, ids, weights)
            torch.testing.assert_close(answer, toy.expected(0, hidden, ids, weights))
        assert not exchange.compute(0, hidden, ids * 0 - 1, weights).any()
        assert ranks[0].report()[0]["requests"] == 0, "it is still computing the other rank's"
