"""From a checkpoint, through vLLM's own expert loader, to a shard's packed bank."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import VllmConfig, set_current_vllm_config

from afdserve.errors import ConfigError
from afdserve.experts.formats import DOWN, UP
from afdserve.experts.packing import PackedMatrices
from afdserve.vllm_plugin import plain_experts
from afdserve.vllm_plugin.ffn.shard import ShardExperts
from afdserve.vllm_plugin.quantised import matrices, stacks
from afdserve.vllm_plugin.quantised.checkpoint import Checkpoint
from afdserve.vllm_plugin.quantised.model_config import HIDDEN
from afdserve.vllm_plugin.quantised.scheme import Scheme
from tests.quantised import writers
from tests.quantised.layers import moe_config
from tests.quantised.writers import LAYOUTS

EXPERTS, HIDDEN_SIZE, WIDTH = 4, 256, 160
HELD = range(2, 4)
SHAPES = {"gate": (WIDTH, HIDDEN_SIZE), "up": (WIDTH, HIDDEN_SIZE), "down": (HIDDEN_SIZE, WIDTH)}
SHORT_GROUPS = ["fp8_block", "awq", "gptq", "gptq_act_order"]
"""The others' libraries cannot write a width that is no multiple of 128."""
WHOLE_GROUPS = ["fp8_tensor", "compressed_fp8_channel", "gptq_v2", "modelopt_nvfp4"]


@contextlib.contextmanager
def second_shard(settings, load_format="auto"):
    config = SimpleNamespace(
        model_config=SimpleNamespace(hf_config=SimpleNamespace(**{HIDDEN: settings})),
        load_config=SimpleNamespace(load_format=load_format),
    )
    place = {"shard": 1, "shards": 2, "home": torch.device("cpu")}
    with (
        mock.patch.multiple(ShardExperts, create=True, **place),
        mock.patch.object(plain_experts, "get_current_vllm_config", lambda: config),
        set_current_vllm_config(VllmConfig()),
    ):
        moe = moe_config(EXPERTS, HIDDEN_SIZE, WIDTH, torch.float32)
        yield ShardExperts(
            "experts", torch.float32, moe, None, mock.Mock(num_fused_shared_experts=0)
        )


def written(writer):
    torch.manual_seed(0)
    return {
        f"{expert}.{name}_proj": writer(torch.randn(shape))
        for expert in range(EXPERTS)
        for name, shape in SHAPES.items()
    }


def loaded(folder, projections, settings):
    """The weights of the shard's bank, and the size that was announced for them."""
    stored = {f"{k}.{s}": x.contiguous() for k, v in projections.items() for s, x in v[0].items()}
    save_file(stored, path := folder / "model.safetensors")
    with second_shard(settings) as layer:
        list(layer.load_weights(Checkpoint([path], Scheme(settings))))
        size = layer.quant_method.stored.bytes
        layer.finish()
    return layer.quant_method.bank.weights, size


def assert_holds(weights, projections):
    for place, expert in enumerate(HELD):
        gate, up, down = (projections[f"{expert}.{name}_proj"][1] for name in SHAPES)
        for which, stack, values in ((UP, weights.up, [gate, up]), (DOWN, weights.down, [down])):
            held = weights.format.dequantise(stack[place], which, place)
            torch.testing.assert_close(held, torch.cat(values).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("layout", SHORT_GROUPS + WHOLE_GROUPS)
def test_a_shard_reads_only_its_own_experts_and_keeps_them_packed(tmp_path, layout):
    writer, settings = LAYOUTS[layout]
    projections = written(writer)
    with mock.patch.object(matrices, "expect", wraps=matrices.expect) as on_read:
        weights, size = loaded(tmp_path, projections, settings)
    names = {call.args[0].name for call in on_read.mock_calls}
    assert {int(name[0]) for name in names if "bias" not in name} == set(HELD)
    assert_holds(weights, projections)
    assert weights.format.layouts and size == sum(x.nbytes for x in weights.tensors().values())


@pytest.mark.parametrize("in_hand", [1, 1 << 26])
def test_threads_share_the_experts_and_leave_torch_as_it_was(tmp_path, monkeypatch, in_hand):
    monkeypatch.setattr(stacks, "WEIGHTS_IN_HAND", in_hand)
    (writer, settings), threads = LAYOUTS["awq"], torch.get_num_threads()
    projections, put, seen = written(writer), PackedMatrices.put, set()
    monkeypatch.setattr(
        PackedMatrices, "put", lambda *x: (seen.add(torch.get_num_threads()), put(*x))
    )
    assert_holds(loaded(tmp_path, projections, settings)[0], projections)
    assert seen == {threads if in_hand == 1 else 1}
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == threads


def test_a_layer_that_was_left_unquantised_stays_as_narrow_as_it_is_stored(tmp_path):
    projections = written(lambda x: ({"weight": x.bfloat16()}, x.bfloat16()))
    weights, size = loaded(tmp_path, projections, LAYOUTS["awq"][1])
    assert_holds(weights, projections)
    assert weights.up.dtype == torch.bfloat16 and size == weights.up.nbytes + weights.down.nbytes


def shuffled_alone(weight):
    stored, values = writers.gptq(weight, shuffled=True)
    codes = writers.quant_utils.unpack_cols(stored["qweight"].T, 4, *weight.shape).flip(1)
    qweight = writers.quant_utils.gptq_pack(codes.T, 4, *codes.T.shape)
    return stored | {"qweight": qweight, "g_idx": stored["g_idx"].flip(0)}, values.flip(1)


@pytest.mark.parametrize(
    ("name", "writer"),
    [
        ("3.down_proj", lambda x: ({"weight": x}, x)),
        ("3.down_proj", lambda x: writers.gptq(x, bits=8)),
        ("2.up_proj", shuffled_alone),
    ],
)
def test_a_layer_that_no_format_holds_is_dequantised_with_a_warning(tmp_path, name, writer):
    projections = written(lambda x: writers.gptq(x, shuffled=True))
    projections[name] = writer(projections[name][1])
    with mock.patch("afdserve.logs.log.warning") as warning:
        weights, _ = loaded(tmp_path, projections, LAYOUTS["gptq_act_order"][1])
    assert_holds(weights, projections)
    assert "is dequantised" in warning.call_args.args[0]


def test_an_absent_matrix_is_named(tmp_path):
    projections = written(writers.awq)
    del projections["3.up_proj"]
    with pytest.raises(ConfigError, match="lacks w13_weight of expert 3 in experts"):
        loaded(tmp_path, projections, LAYOUTS["awq"][1])


@pytest.mark.parametrize("shape", [(WIDTH - 8, 256), (WIDTH + 8, 256), (WIDTH, 128), (WIDTH, 384)])
def test_a_matrix_of_another_shape_is_named_with_its_file(tmp_path, shape):
    projections = written(writers.awq) | {"3.up_proj": writers.awq(torch.randn(shape))}
    with pytest.raises(ConfigError, match=r"model.safetensors, 3.up_proj.qweight gives"):
        loaded(tmp_path, projections, LAYOUTS["awq"][1])


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        ("fp8_block", "fp8"),
        ("awq", "int4"),
        ("compressed_mxfp4", "mxfp4"),
        ("compressed_nvfp4", "nvfp4"),
    ],
)
def test_random_weights_have_the_checkpoints_format(layout, kind):
    with second_shard(LAYOUTS[layout][1], "dummy") as layer:
        layer.finish()
    weights = layer.quant_method.bank.weights
    first, second = (weights.format.dequantise(weights.up[x], UP, x) for x in range(2))
    assert weights.format.layouts[UP].kind == kind and not first.equal(second)
    assert float(first.std()) == pytest.approx(0.3 * HIDDEN_SIZE**-0.5, rel=0.4)
