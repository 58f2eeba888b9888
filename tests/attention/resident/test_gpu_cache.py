"""StreamCache on a GPU, against the reference policy and the reference experts."""

import dataclasses
import math

import pytest
import torch

from afdserve.attention.resident.stream_cache import StreamCache
from afdserve.backends import backend_of
from afdserve.experts.host_copy import HostCopy
from afdserve.experts.reference import ACTIVATIONS
from tests.attention.resident import cases
from tests.experts import packed_cases

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
LAYERS, EXPERTS, TOP_K = 3, 24, 4


@pytest.fixture
def stream_cache():
    copies = []

    def make(slots, dtype=torch.bfloat16, hidden=320, width=96, seeded=None, **options):
        seeded = seeded or cases.seeded_layers(LAYERS, EXPERTS, hidden, width, dtype, **options)
        copies.append(HostCopy.taking(seeded))
        layers, mapped = copies[-1].layers(), copies[-1].layers(backend_of(GPU))
        owners = cases.shard_table(LAYERS, EXPERTS, GPU)
        return layers, StreamCache(layers, owners, slots, cases.RATES, mapped)

    yield make
    torch.cuda.synchronize()
    for copy in copies:
        copy.region.close()


@pytest.mark.parametrize("slots", [2, 30, LAYERS * EXPERTS])
def test_decode_and_prefill_with_every_tile(stream_cache, slots):
    layers, cache = stream_cache(slots, hidden=512, width=256)
    steps = [(1, 1), (8, 5), (4, 0), (90, 90), (180, 170), (300, 300), (700, 700), (1, 1)]
    cases.check_steps(cache, layers, steps, TOP_K)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_biases_and_uneven_sizes(stream_cache, activation):
    options = {"biases": True, "weight_on_input": activation == "gelu", "gain": 4}
    layers, cache = stream_cache(30, torch.float16, activation=activation, **options)
    cases.check_steps(cache, layers, [(3, 3), (90, 80)], TOP_K)


@pytest.mark.parametrize("name", packed_cases.FORMATS)
@pytest.mark.parametrize(
    ("dtype", "sizes", "options"),
    [
        (torch.bfloat16, (512, 256), {}),
        (torch.float16, (168, 41), {"weight_on_input": True}),
        (torch.bfloat16, (480, 96), {"activation": "swigluoai", "biases": torch.bfloat16}),
    ],
)
def test_packed_experts_with_every_tile(stream_cache, name, dtype, sizes, options):
    seeded = [
        packed_cases.seeded_layer(name, EXPERTS, *sizes, seed=n, **options) for n in range(LAYERS)
    ]
    layers, cache = stream_cache(30, seeded=seeded)
    cases.check_steps(
        cache, layers, [(1, 1), (8, 5), (90, 90), (180, 170), (300, 300)], TOP_K, dtype
    )
    assert min(cache.pick_counts()) > 0


def test_unpinned_experts_are_never_fetched():
    layers = cases.seeded_layers(LAYERS, EXPERTS, 320, 96, torch.bfloat16)
    rates = dataclasses.replace(cases.RATES, fetch_s=math.inf)
    cache = StreamCache(layers, cases.shard_table(LAYERS, EXPERTS, GPU), 30, rates, [])
    cases.check_steps(cache, layers, [(3, 3), (90, 80)], TOP_K)
    assert cache.pick_counts().fetched == 0


@pytest.mark.parametrize("tokens", [4, 64])
def test_a_graph_follows_its_inputs_between_prefills_in_two_halves(stream_cache, tokens):
    layers, cache = stream_cache(30)

    def batch_of(seed, size, real):
        return cases.seeded_batch(seed, size, real, TOP_K, layers[0], torch.bfloat16)

    def forward(*halves):
        return [cases.through(cache, n, *half) for n in range(LAYERS) for half in halves]

    inputs = [x.to(GPU) for x in batch_of(0, tokens, tokens)]
    forward(inputs)
    cache.end_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        answers = forward(inputs)
    for step in range(8):
        halves = [batch_of(100 * half + step, 90, 90) for half in (1, 2)]
        batch = batch_of(step, tokens, tokens - step % 3)
        for target, source in zip(inputs, batch, strict=True):
            target.copy_(source)
        prefill = forward(*([x.to(GPU) for x in half] for half in halves))
        cache.end_step()
        graph.replay()
        for turn, answer in enumerate(prefill):
            cases.check_answer(layers[turn // 2], halves[turn % 2], *answer)
        for layer, answer in zip(layers, answers, strict=True):
            cases.check_answer(layer, batch, *answer)
    cases.check_table(cache.state)
    assert min(cache.pick_counts()) > 0
