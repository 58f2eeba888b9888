"""An FFN rank holds its experts once, and no wider than their values need."""

import gc
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    RoutingMethodType,
)
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.ffn import loading, shard

EXPERTS, HIDDEN, WIDTH = 4, 32, 16
HELD = slice(2, 4)


@pytest.fixture
def model():
    """Two layers of the second of two shards, to be run in float32."""
    moe = {
        "num_experts": EXPERTS, "num_local_experts": EXPERTS, "num_logical_experts": EXPERTS,
        "experts_per_token": 2, "hidden_dim": HIDDEN, "intermediate_size": WIDTH,
        "moe_parallel_config": FusedMoEParallelConfig.make_no_parallel(),
        "activation": MoEActivation.SILU, "in_dtype": torch.float32, "device": "cpu",
        "routing_method": RoutingMethodType.Default,
    }  # fmt: skip
    manager = mock.Mock(num_fused_shared_experts=0)
    place = {"shard": 1, "shards": 2, "home": torch.device("cpu")}
    with (
        mock.patch.multiple(shard.ShardExperts, create=True, **place),
        set_current_vllm_config(VllmConfig()),
    ):
        layers = torch.nn.ModuleList(
            shard.ShardExperts(name, torch.float32, FusedMoEConfig(**moe), None, manager)
            for name in ("first", "second")
        )
        record_metadata_for_reloading(layers)
        yield layers


def drawn(dtype):
    torch.manual_seed(0)
    shapes = (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def by_expert(model, up, down, experts=range(EXPERTS)):
    """As from a checkpoint that is not ordered by layer."""
    for expert in experts:
        for layer in model:
            for part, weight in zip(("w1", "w3"), up[expert].chunk(2), strict=True):
                layer.w13_weight.weight_loader(layer.w13_weight, weight, "weight", part, expert)
            layer.w2_weight.weight_loader(layer.w2_weight, down[expert], "weight", "w2", expert)


def by_copy(model, up, down):
    for layer in model:
        layer.w13_weight.copy_(up)
        layer.w2_weight.copy_(down)


def by_data(model, up, down):
    for layer in model:
        layer.w13_weight.data.copy_(up[HELD])
        layer.w2_weight.data.copy_(down[HELD])


def load(model, fill):
    loader = mock.Mock(load_weights=lambda *_: fill())
    with mock.patch.object(loading, "get_model_loader", lambda _: loader):
        loading._load(mock.Mock(), None, model, 2)


def storages(model):
    return [StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters()]


@pytest.mark.parametrize("fill", [by_expert, by_copy])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_bfloat16_values_are_never_held_in_float32(model, fill, stored):
    up, down = (weight.to(stored) for weight in drawn(torch.bfloat16))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    first = storages(model)
    load(model, lambda: fill(model, up, down))
    for layer in model:
        assert layer.w13_weight.equal(up[HELD].bfloat16())
        layer.finish()
    assert not any(storage.expired() for storage in first)


@pytest.mark.parametrize("fill", [by_expert, by_copy, by_data])
@pytest.mark.parametrize("stored", [torch.float16, torch.float32])
def test_other_values_are_not_rounded(model, fill, stored):
    up, down = drawn(stored)
    up[2] = up[2].bfloat16()  # So that one expert is already there when the layer must widen.
    first = storages(model)
    load(model, lambda: fill(model, up, down))
    for layer in model:
        assert layer.w13_weight.equal(up[HELD].float())
        assert layer.w2_weight.equal(down[HELD].float())
    assert all(storage.expired() for storage in first)


def test_an_absent_expert_is_still_noticed_after_widening(model):
    with pytest.raises(ConfigError, match="lacks w13_weight of expert 3"):
        load(model, lambda: by_expert(model, *drawn(torch.float32), experts=[2]))


def test_a_method_that_repacks_frees_the_originals_at_once(model):
    def repack(layer):
        for name, parameter in list(layer.named_parameters()):
            setattr(layer, name, torch.nn.Parameter(parameter.mT.contiguous(), False))

    load(model, lambda: by_expert(model, *drawn(torch.bfloat16)))
    gc.disable()
    try:
        for layer in model:
            originals = storages(layer)
            layer.quant_method.process_weights_after_loading = repack
            layer.finish()
            assert [storage.expired() for storage in originals] == [True, True]
    finally:
        gc.enable()
