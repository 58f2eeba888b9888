import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from afdserve.attention.resident.host_cache import HostCache
from afdserve.attention.resident.state import FIRST_SLOT
from afdserve.errors import ConfigError
from afdserve.experts.reference import ACTIVATIONS
from tests.attention.resident import cases
from tests.attention.resident.cases import RATES

LAYERS, EXPERTS, TOP_K = 3, 8, 3
STEP = st.sampled_from([(0, 0), (1, 1), (2, 0), (4, 3), (9, 9), (24, 23)])


def host_cache(slots, rates=RATES, dtype=torch.float32, **options):
    layers = cases.seeded_layers(LAYERS, EXPERTS, 32, 16, dtype, **options)
    return layers, HostCache(layers, cases.shard_table(LAYERS, EXPERTS), slots, rates)


def run(cache, layers, steps, halves=1, rows=torch.float32):
    """Checks each layer's answer and counts."""
    for step, (tokens, real) in enumerate(steps):
        for turn in range(LAYERS * halves):
            layer, before = turn // halves, cache.pick_counts()
            batch = cases.seeded_batch(step * 100 + turn, tokens, real, TOP_K, layers[0], rows)
            picks, partial = cases.through(cache, layer, *batch)
            cases.check_answer(layers[layer], batch, picks, partial)
            cases.check_table(cache.state)
            resident, fetched, sent = (
                a - b for a, b in zip(cache.pick_counts(), before, strict=True)
            )
            assert resident + fetched == (picks >= FIRST_SLOT).sum()
            assert resident + fetched + sent == (picks >= 0).sum()
        cache.end_step()


@settings(max_examples=30)
@given(
    slots=st.integers(1, LAYERS * EXPERTS),
    steps=st.lists(STEP, min_size=1, max_size=4),
    halves=st.integers(1, 2),
    fetch_s=st.sampled_from([1e-6, 200e-6, 800e-6]),
    dtypes=st.sampled_from(
        [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.bfloat16,) * 2]
    ),
    activation=st.sampled_from(list(ACTIVATIONS)),
    biases=st.booleans(),
    weight_on_input=st.booleans(),
)
def test_every_pick_is_computed_and_counted_once(slots, steps, halves, fetch_s, dtypes, **options):
    rates = dataclasses.replace(RATES, fetch_s=fetch_s)
    layers, cache = host_cache(slots, rates, dtypes[0], **options)
    run(cache, layers, steps, halves, dtypes[1])


def test_float32_weights_that_came_from_bfloat16_follow_their_slots():
    narrow = cases.seeded_layers(LAYERS, EXPERTS, 32, 16, torch.bfloat16)
    layers = [layer.converted(torch.Tensor.float) for layer in narrow]
    cache = HostCache(layers, cases.shard_table(LAYERS, EXPERTS), 6, RATES)
    run(cache, layers, [(4, 4)] * 3)
    assert min(cache.pick_counts()) > 0


def test_nothing_is_fetched_or_sent_when_all_experts_fit():
    layers, cache = host_cache(1000)
    run(cache, layers, [(1, 1), (24, 24)])
    assert cache.state.slots == LAYERS * EXPERTS and cache.pick_counts()[1:] == (0, 0)


def test_without_a_link_the_first_residents_stay():
    layers, cache = host_cache(9, dataclasses.replace(RATES, fetch_s=math.inf))
    holders = cache.state.holders.clone()
    run(cache, layers, [(1, 1), (24, 24)])
    assert torch.equal(cache.state.holders, holders) and cache.pick_counts().fetched == 0


def test_unlike_layers_and_empty_caches_are_refused():
    layers, _ = host_cache(1)
    with pytest.raises(ConfigError, match="outside 1 to"):
        host_cache(0)
    layers[1].activation = "gelu"
    with pytest.raises(ConfigError, match="one shape, dtype and activation"):
        HostCache(layers, cases.shard_table(LAYERS, EXPERTS), 4, RATES)
