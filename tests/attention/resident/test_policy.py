import pytest
import torch

from afdserve.attention.resident.policy import Policy
from afdserve.attention.resident.state import FIRST_SLOT, CacheState, Rates, copies_in
from tests.attention.resident.cases import RATES, check_table, shard_table

LAYERS, EXPERTS = 8, 32


class Planner:
    def __init__(self, slots, rates=RATES):
        self.state = CacheState(shard_table(LAYERS, EXPERTS), slots, rates)
        self.policy, self.staged = Policy(self.state), torch.zeros_like(self.state.fetches)

    def plan(self, layer, experts, top_k=1):
        """Tokens that pick `experts` in turn. Returns those that are fetched."""
        ids = torch.tensor(list(experts), dtype=torch.int32).view(-1, top_k)
        self.policy.plan(layer, ids, torch.tensor([len(ids)]))
        return [expert for expert, _ in copies_in(self.state.fetches)]

    def step(self, experts):
        """Returns the share of picks that were resident."""
        before = int(self.state.totals[0])
        for layer in range(LAYERS):
            self.plan(layer, experts, top_k=4)
            if self.state.stages_after(layer, len(experts)):
                self.policy.stage(layer + 1, self.staged)
                self.state.arrived[layer + 1] = self.staged[0]
        return (int(self.state.totals[0]) - before) / (LAYERS * len(experts))


@pytest.mark.parametrize(("fetch_s", "fetched"), [(1e-4, 6), (2e-4, 4), (5e-4, 2), (1.0, 0)])
def test_misses_are_split_in_proportion_to_the_rates(fetch_s, fetched):
    assert len(Planner(64, Rates(fetch_s, 1e-4, 0)).plan(0, range(20, 32))) == fetched


def test_the_cores_take_the_experts_with_the_fewest_tokens():
    assert Planner(64).plan(0, [20, 21, 21, 21, 22, 23, 23]) == [21, 23]


def test_a_step_that_needs_twice_the_cache_still_hits():
    planner = Planner(64)
    shares = [planner.step(range(16, 32)) for _ in range(12)]
    assert min(shares[8:]) >= 0.5 - 8 / 128  # All slots but those of one layer's fetches.


def test_the_cache_follows_a_change_of_routing():
    planner = Planner(32)
    for experts in (range(8, 12), range(20, 24)):
        shares = [planner.step(experts) for _ in range(40)]
        assert shares[0] == 0 and shares[-1] == 1


def test_prefills_keep_what_decode_has_learnt():
    planner = Planner(64)
    learnt = [planner.step(range(28, 32)) for _ in range(20)][-1]
    for _ in range(20):
        planner.step(list(range(28)) * 10)
    assert planner.step(range(28, 32)) == learnt == 1
    check_table(planner.state)


def test_staged_experts_stay_until_their_layer_and_count_as_fetched():
    planner = Planner(16, Rates(1e-9, 1e-4, 0))
    planner.state.depth[0] = 3
    planner.policy.stage(1, planner.staged)
    experts = [expert for expert, _ in copies_in(planner.staged)]
    assert len(experts) == 3 and len(planner.plan(0, range(16, 32))) == 16 - 3
    assert (planner.state.owners[1, experts] >= FIRST_SLOT).all()
    planner.state.totals.zero_()
    planner.plan(1, experts)
    planner.plan(1, experts[:1])
    assert planner.state.totals.tolist() == [1, 3, 0]


@pytest.mark.parametrize(("arrived", "fetched", "depth"), [(4, 6, 6), (0, 4, 1)])
def test_copies_under_way_count_as_work_of_the_link(arrived, fetched, depth):
    planner = Planner(64, Rates(1e-4, 1e-4, 0))
    planner.state.depth[0] = 4
    planner.policy.stage(1, planner.staged)
    planner.state.arrived[1] = arrived
    assert len(planner.plan(1, range(20, 32))) == fetched
    assert planner.state.depth == depth
