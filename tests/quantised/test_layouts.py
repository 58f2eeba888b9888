"""Each layout's reader, against what the format's own library or vLLM's makes of the same bytes."""

import pytest
import torch
from safetensors.torch import save_file
from vllm.scalar_type import scalar_types

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.quantised.checkpoint import Checkpoint
from afdserve.vllm_plugin.quantised.scheme import Scheme
from tests.quantised import writers
from tests.quantised.writers import LAYOUTS


def drawn(*shape):
    torch.manual_seed(0)
    return torch.randn(shape)


def weights_of(folder, stored, settings, stem="proj."):
    """Each tensor is in a file of its own, as where a matrix straddles two."""
    files = [folder / f"of{suffix}.safetensors" for suffix in stored]
    for path, (suffix, tensor) in zip(files, stored.items(), strict=True):
        save_file({stem + suffix: tensor.contiguous()}, path)
    return dict(Checkpoint(files, Scheme(settings)))


def assert_reads(folder, written, settings):
    stored, values = written
    ((name, weight),) = weights_of(folder, stored, settings).items()
    assert name == "proj.weight"
    torch.testing.assert_close(weight.read(), values, rtol=1e-6, atol=0)
    return weight


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_matrix_reads_as_its_library_reads_it(tmp_path, layout):
    writer, settings = LAYOUTS[layout]
    written = writer(original := drawn(256, 384))
    assert (written[1] - original).norm() < 0.25 * original.norm()
    weight = assert_reads(tmp_path, written, settings)
    for rows in (slice(None), slice(128, 256), slice(96, 160)):
        torch.testing.assert_close(weight[rows].quantised().dequantise(), written[1][rows])


@pytest.mark.parametrize("layout", ["fp8_block", "awq", "gptq", "gptq_act_order", "gptq_v2"])
def test_the_last_group_may_be_short(tmp_path, layout):
    writer, settings = LAYOUTS[layout]
    assert_reads(tmp_path, writer(drawn(200, 208)), settings)


def test_packed_words_may_be_part_empty(tmp_path):
    writer, settings = LAYOUTS["compressed_int4_channel"]
    assert_reads(tmp_path, writer(drawn(21, 45)), settings)


@pytest.mark.parametrize(
    ("word", "settings", "zeros"),
    [
        (0x77777777, {"sym": True}, [8] * 8),
        (0x88888888, {"sym": True, "dynamic": {"-:.*attn.*": {}}}, [8] * 8),
        (0x88888880 - 0x11111111, {"sym": False}, [0] + [8] * 7),
        (0x76543210, {"sym": True, "dynamic": {"+:.*": {"sym": False}}}, [*range(1, 9)]),
        (0x76543210, {"sym": False, "checkpoint_format": "gptq_v2"}, [*range(8)]),
    ],
)
def test_gptqs_zero_points(tmp_path, word, settings, zeros):
    stored = {
        "qweight": torch.zeros(16, 8, dtype=torch.int32),
        "qzeros": torch.tensor([[word]]).int(),
        "scales": torch.ones(1, 8),
    }
    values = -torch.tensor(zeros).float()[:, None].expand(8, 128)
    assert_reads(tmp_path, (stored, values), LAYOUTS["gptq"][1] | settings)


def test_a_group_size_of_minus_one_means_whole_rows(tmp_path):
    settings = LAYOUTS["gptq"][1] | {"group_size": -1}
    assert_reads(tmp_path, writers.gptq(drawn(32, 200), group=200), settings)


@pytest.mark.older_vllm("the compressed-tensors of later ones has no activation order")
def test_activation_order_is_as_compressed_tensors_reads_it(tmp_path):
    stored = writers.compressed_in_activation_order(drawn(32, 256))[0]
    settings = LAYOUTS["compressed_int4_act_order"][1]
    scheme = writers.QuantizationScheme(**settings["config_groups"]["all"])
    widened = stored | {"weight_scale": stored["weight_scale"].float()}
    library = writers.BaseCompressor.get_value_from_registry("pack-quantized")
    assert_reads(tmp_path, (stored, library.decompress(widened, scheme)["weight"]), settings)


@pytest.mark.older_vllm("later ones have no activation order")
def test_activation_order_is_as_vllm_quantises_it(tmp_path):
    values, codes, scales, groups, _ = writers.quant_utils.gptq_quantize_weights(
        drawn(256, 32), scalar_types.uint4b8, 128, act_order=True
    )
    stored = {
        "qweight": writers.quant_utils.gptq_pack(codes, 4, 256, 32),
        "qzeros": torch.full((2, 4), 0x77777777, dtype=torch.int32),
        "scales": scales,
        "g_idx": groups,
    }
    assert_reads(tmp_path, (stored, values.T), LAYOUTS["gptq_act_order"][1])


def test_dense_layers_may_have_eight_bits_but_experts_cannot_keep_them(tmp_path):
    dynamic = {"dynamic": {"+:.*proj": {"bits": 8, "group_size": 64}}}
    cases = [
        (writers.gptq(drawn(32, 256), group=64, bits=8), LAYOUTS["gptq"][1] | dynamic),
        (writers.compressed_integers(drawn(32, 256), bits=8), LAYOUTS["compressed_int4"][1]),
    ]
    codes, scale = torch.randint(-128, 128, (32, 256), dtype=torch.int8), torch.rand(32, 1)
    cases += [(({"weight": codes, "weight_scale": scale}, codes * scale), cases[1][1])]
    for written, settings in cases:
        assert assert_reads(tmp_path, written, settings).quantised() is None


def test_mxfp4_stacks_read_as_transformers_reads_them(tmp_path):
    stored, values = writers.mxfp4_blocks(drawn(3, 96, 40))
    (weight,) = weights_of(tmp_path, stored, {"quant_method": "mxfp4"}, "up_proj").values()
    assert weight.read().equal(values)
    assert weight.mT.contiguous()[2].quantised().dequantise().equal(values[2].T)


def test_a_stack_in_fp8_may_have_its_inputs_first(tmp_path):
    each = [writers.fp8_blocks(matrix) for matrix in drawn(2, 128, 512)]
    stored = {
        suffix: torch.stack([x[0][name].view(dtype) for x in each]).view(each[0][0][name].dtype)
        for suffix, name, dtype in [
            ("", "weight", torch.uint8),
            ("_scale_inv", "weight_scale_inv", torch.float32),
        ]
    }
    (weight,) = weights_of(tmp_path, stored, LAYOUTS["fp8_block"][1], "gate_up_proj").values()
    up = weight.mT.chunk(2, dim=1)[1][1]
    torch.testing.assert_close(up.quantised().dequantise(), each[1][1].T[256:])


def test_what_a_loader_computes_or_changes_has_the_plain_values(tmp_path):
    stored, values = writers.awq(drawn(32, 128))
    (weight,) = weights_of(tmp_path, stored, LAYOUTS["awq"][1]).values()
    assert torch.cat([weight, weight * 2]).equal(torch.cat([values, values * 2]))
    assert weight.view(2, 16, 128).transpose(0, 1).reshape(32, 128)[1].equal(values[16])
    weight[:8].zero_()
    values[:8] = 0
    assert torch.empty(32, 128).copy_(weight).equal(values) and weight.quantised() is None


def test_only_a_bias_of_zeros_beside_gptq_is_left_out(tmp_path):
    stored = writers.gptq(drawn(32, 128))[0] | {"bias": torch.ones(32)}
    assert set(weights_of(tmp_path, stored, LAYOUTS["gptq"][1])) == {"proj.weight", "proj.bias"}


@pytest.mark.parametrize(
    "layout", ["fp8_block", "awq", "gptq", "compressed_int4", "modelopt_nvfp4"]
)
@pytest.mark.parametrize("fault", ["missing", "shape"])
def test_faulty_scales_are_one_line_that_names_a_file(tmp_path, layout, fault):
    writer, settings = LAYOUTS[layout]
    stored = writer(drawn(384, 384))[0]
    name = next(name for name in stored if "scale" in name)
    scales = stored.pop(name)
    if fault == "shape":
        stored[name] = scales[:-1]
    with pytest.raises(ConfigError, match=rf"^In {tmp_path}/\w+.safetensors, proj\.[^\n]+$"):
        weights_of(tmp_path, stored, settings)
