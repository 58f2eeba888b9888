"""A linear layer takes exactly the checkpoint's tensor, on any tensor-parallel rank."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import linear

from afdserve.vllm_plugin import weight_sizes
from afdserve.vllm_plugin.weight_sizes import checking_linear_layers

WIDTH = 16
LAYERS = {
    "rows": (lambda: linear.ColumnParallelLinear(WIDTH, 8), {None: 8}),
    "columns": (lambda: linear.RowParallelLinear(WIDTH, 8), {None: 8}),
    "merged": (lambda: linear.MergedColumnParallelLinear(WIDTH, [8, 4]), {0: 8, 1: 4}),
    "some merged": (
        lambda: linear.MergedColumnParallelLinear(WIDTH, [8, 4, 4]),
        {(0, 1): 12, 2: 4},
    ),
    "qkv": (lambda: linear.QKVParallelLinear(WIDTH, 2, 8, 2), {"q": 16, "k": 4, "v": 4}),
    "fused qkv": (lambda: linear.QKVParallelLinear(WIDTH, 2, 8, 2), {None: 24}),
}


@pytest.fixture(autouse=True, params=[1, 4])
def last_rank(request, monkeypatch):
    """With four ranks, each of the two KV heads has two copies."""
    group = SimpleNamespace(world_size=request.param, rank_in_group=request.param - 1)
    monkeypatch.setattr(parallel_state, "_TP", group)
    with set_current_vllm_config(VllmConfig()):
        yield


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(weight_sizes.log, "warning", lambda text, *x: seen.append(text % x))
    return seen


def load(layer, part, *shape):
    parts = [] if part is None else [part]
    layer.weight.weight_loader(layer.weight, torch.ones(shape), *parts)


@pytest.mark.parametrize("kind", LAYERS)
def test_tensors_of_the_right_size_load_and_larger_ones_do_not(kind, warnings):
    build, rows = LAYERS[kind]
    layer = build()
    own_loader = layer.weight.weight_loader
    with checking_linear_layers(layer):
        for part, count in rows.items():
            load(layer, part, count, WIDTH)
            larger = (count, WIDTH + 1) if kind == "columns" else (count + 1, WIDTH)
            with pytest.raises(ValueError, match=f"takes {WIDTH if kind == 'columns' else count} "):
                load(layer, part, *larger)
    assert (layer.weight == 1).all() and layer.weight.weight_loader == own_loader
    assert not warnings


def test_a_part_that_never_came_is_warned_of_and_left_as_it_was(warnings):
    layer = linear.QKVParallelLinear(WIDTH, 2, 8, 2, prefix="layers.3.qkv_proj")
    layer.weight.data.fill_(1)
    with checking_linear_layers(layer):
        load(layer, "q", 16, WIDTH)
        load(layer, "v", 4, WIDTH)
    (warning,) = warnings
    assert "1 of the model's matrices" in warning and "layers.3.qkv_proj" in warning
    assert (layer.weight == 1).all()
