"""Resident experts of layers that differ in format, between a real exchange and FFN rank."""

import pytest
import torch

from afdserve.attention.resident.cache import expert_bytes, runs_of
from afdserve.attention.resident.residents import work_bytes
from afdserve.experts.reference import reference_experts
from tests import toy
from tests.experts.packed_cases import seeded_layer

STEPS = [1, 2, 45, 3, 1]


def layers_of(name):
    """The first is left unquantised."""
    sizes = toy.EXPERTS, toy.HIDDEN, toy.WIDTH
    return [
        toy.weights(0),
        *(seeded_layer(name, *sizes, seed=n, biases=torch.float16) for n in (1, 2)),
    ]


def run_steps(monkeypatch, layers, room):
    """The picks that were resident, fetched and sent, and the bytes of the slots."""
    monkeypatch.setattr(toy, "weights", layers.__getitem__)
    with toy.Deployment() as d:
        d.sharing_ffn()
        exchange = d.attention(resident_experts=room)
        taken = exchange.keep_experts() - work_bytes(layers[0], exchange.lane_tokens * toy.TOP_K)
        for seed, tokens in enumerate(STEPS):
            for index, layer in enumerate(layers):
                batch = toy.batch(tokens, 10 * seed + index)
                wanted = reference_experts(layer, *batch)
                torch.testing.assert_close(exchange.compute(index, *batch), wanted)
        counters = exchange.heartbeat().counters
    return (counters.resident_picks, counters.fetched_picks, counters.sent_picks), taken


@pytest.mark.parametrize("name", ["fp8", "int4-ordered", "nvfp4"])
def test_each_run_of_layers_keeps_its_share(monkeypatch, name):
    layers = layers_of(name)
    counts, taken = run_steps(monkeypatch, layers, "30%")
    assert runs_of(layers) == [slice(0, 1), slice(1, 3)]
    assert sum(counts) == sum(STEPS) * toy.LAYERS * toy.TOP_K and counts[0] + counts[1] > 0
    assert taken == 2 * sum(map(expert_bytes, layers))


def test_with_all_resident_nothing_is_sent(monkeypatch):
    assert run_steps(monkeypatch, layers_of("mxfp4"), "100%")[0][1:] == (0, 0)


def test_a_size_is_kept_to_even_if_a_run_then_has_no_slot(monkeypatch):
    layers = layers_of("mxfp4")
    room = sum(map(expert_bytes, layers)) * 5 // 6
    assert run_steps(monkeypatch, layers, f"{room / 1024}K")[1] == expert_bytes(layers[1])


def test_warming_up_reaches_every_run(monkeypatch):
    monkeypatch.setattr(toy, "weights", layers_of("fp8").__getitem__)
    with toy.Deployment() as d:
        d.sharing_ffn()
        exchange, warmed = d.attention(resident_experts="30%"), set()
        exchange.keep_experts()
        monkeypatch.setattr(exchange, "rings", False)
        monkeypatch.setattr(exchange, "compute", lambda layer, *_, **__: warmed.add(layer))
        exchange.warm_up()
    assert warmed == {0, 1}
