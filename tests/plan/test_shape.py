import json
import random

import msgspec
import numpy as np
import pytest
from safetensors.numpy import save_file

from afdserve.errors import ConfigError
from afdserve.plan.model import read_model
from afdserve.plan.profile import Hardware, Profile, read_profile
from afdserve.plan.shape import CHECKED, describe, shape_of
from tests.plan.configs import DEEPSEEK_V3, KINDS, QWEN3_6, QWEN3_30B, SMALL, data, plan_json

ENTRY = 2 * 2 * 2 * 16
"""SMALL's key and value in one layer."""
ATTENTION, ROUTER, EXPERT, EMBEDDINGS = 64 * 16 * (4 + 2 + 2 + 4), 64 * 8, 3 * 64 * 32, 2 * 6400


@pytest.mark.parametrize(
    ("config", "billions", "request_mib"),
    [(QWEN3_30B, 30.5, 768), (DEEPSEEK_V3, 671, 549), (QWEN3_6, 35, 160 + 60)],
)
def test_parameters_match_the_published_counts(config, billions, request_mib):
    shape = shape_of(config)
    experts = shape.expert_layers * shape.experts * shape.expert_parameters
    total = shape.dense_parameters + 2 * shape.embedding_parameters + experts
    assert total / 1e9 == pytest.approx(billions, rel=0.01)
    assert shape.request_bytes(8192) == request_mib << 20


@pytest.mark.parametrize(
    ("kind", "size", "in_fp8"),
    [
        ("full", 4000 * ENTRY, 2000 * ENTRY),
        ("sliding", 2200 * ENTRY, 1100 * ENTRY),
        ("all sliding", 400 * ENTRY, 200 * ENTRY),
        ("window unused", 4000 * ENTRY, 2000 * ENTRY),
        ("wider windows", 1600 * ENTRY, 800 * ENTRY),
        ("chunked", 1300 * ENTRY, 650 * ENTRY),
        ("latent", 4000 * 64, 4000 * 32),
        ("sparse", 4000 * 64 + 2000 * 16, 4000 * 32 + 2000 * 16),
        ("compressed", (40 + 500 + 10) * 32 + 500 * 16, 550 * 16 + 500 * 16),
        ("linear", 1000 * ENTRY + 3 * 4 * 32 * 8, 500 * ENTRY + 3 * 4 * 32 * 8),
        ("mamba", 1000 * ENTRY + 4 * 32 * 10, 500 * ENTRY + 4 * 32 * 10),
    ],
)
def test_a_request_of_1000_tokens_in_each_kind_of_layer(kind, size, in_fp8, tmp_path):
    shape = shape_of(SMALL | KINDS[kind])
    assert (shape.request_bytes(1000), shape.request_bytes(1000, is_fp8=True)) == (size, in_fp8)
    hardware = Hardware("card", "gpu", 1, 1, 1)
    profile = Profile(kind="ffn", model=kind, shape=shape, hardware=hardware, rows=[])
    (tmp_path / "profile.json").write_text(profile.as_json())
    assert read_profile(tmp_path / "profile.json").shape == shape


def test_tensor_parallelism_divides_a_cache_only_by_its_heads():
    latent, grouped = shape_of(DEEPSEEK_V3), shape_of(QWEN3_30B)
    assert latent.request_bytes(100, 8) == latent.request_bytes(100)
    assert grouped.request_bytes(100, 8) == grouped.request_bytes(100) / 4


@pytest.mark.parametrize(
    ("change", "sparse", "more"),
    [
        ({}, 4, 0),
        ({"first_k_dense_replace": 1}, 3, 3 * 64 * 128),
        ({"moe_layer_freq": [0, 1, 1, 1]}, 3, 3 * 64 * 128),
        ({"moe_layers_enum": "1,2"}, 2, 2 * 3 * 64 * 128),
        ({"interleave_moe_layer_step": 2, "intermediate_size_mlp": 10}, 2, 2 * 3 * 64 * 10),
        ({"n_shared_experts": 2}, 4, 4 * 2 * EXPERT),
        ({"enable_moe_block": True}, 4, 4 * 3 * 64 * 128),
        ({"tie_word_embeddings": True}, 4, -6400),
    ],
)
def test_interleaved_and_shared_experts(change, sparse, more):
    shape = shape_of(SMALL | change)
    assert shape.expert_bytes == 2 * sparse * 8 * EXPERT
    assert shape.other_bytes == 2 * (4 * ATTENTION + sparse * ROUTER + EMBEDDINGS + more)


def test_experts_without_a_gate_at_a_latent_width():
    shape = shape_of(SMALL | KINDS["mamba"] | {"moe_latent_size": 16})
    assert (shape.expert_bytes, shape.row_width) == (2 * 2 * 8 * 2 * 16 * 32, 16)


def groups(targets=("Linear",), **weights):
    own = {"all": {"targets": targets, "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": own}


@pytest.mark.parametrize(
    ("quantisation", "experts", "attention"),
    [
        ({"quant_method": "fp8"}, 1, 1),
        ({"quant_method": "fp8", "modules_to_not_convert": ["self_attn", "gate"]}, 1, 2),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.0.block_sparse_moe"]}, 1.25, 1),
        ({"quant_method": "mxfp4"}, 17 / 32, 2),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 0.5 + 2.5 / 32, 0.5 + 2.5 / 32),
        (
            {"quant_method": "gptq", "bits": 8, "group_size": -1, "dynamic": {"-:.*attn.*": {}}},
            1,
            2,
        ),
        (groups(num_bits=4, group_size=32) | {"ignore": ["re:.*self_attn.*"]}, 9 / 16, 2),
        (groups(["re:.*experts.*"], num_bits=4, group_size=32, type="float"), 17 / 32, 2),
        (groups(num_bits=8, type="float"), 1, 1),
        (
            {"quant_algo": "NVFP4", "ignore": ["model.language_model.layers.*.self_attn*"]},
            9 / 16,
            2,
        ),
        ({"quantized_layers": {"experts": {"quant_algo": "NVFP4"}}}, 9 / 16, 2),
    ],
)
def test_bytes_for_a_parameter_in_each_quantisation(quantisation, experts, attention):
    shape, notes = describe(SMALL | {"model_type": "mixtral", "quantization_config": quantisation})
    assert (shape.expert_bytes, notes) == (experts * 4 * 8 * EXPERT, [])
    unquantised = 2 * (4 * ROUTER + EMBEDDINGS)
    assert shape.other_bytes == pytest.approx(attention * 4 * ATTENTION + unquantised)


def test_quantisation_that_only_hf_quant_config_names(folder):
    model = folder(SMALL)
    stored = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (model / "hf_quant_config.json").write_text(json.dumps(stored), encoding="utf-8-sig")
    found = read_model(str(model))
    assert found.shape.weight_bytes == 9 / 16 and "asks for an FP8 cache" in found.notes[-1]


def test_a_checkpoints_headers_override_its_config(folder):
    model, half = folder(SMALL), np.float16
    tensors = {
        "model.layers.0.mlp.experts.3.up_proj.weight": np.zeros(3000, half),
        "model.layers.1.moe.input_linear.weight": np.zeros((8, 10, 10), np.float32),
        "model.embed_tokens.weight": np.zeros(20_000, half),
        "model.layers.4.mlp.experts.0.up_proj.weight": np.zeros(7, half),
        "visual.blocks.0.weight": np.zeros(7, half),
    }
    save_file(tensors, model / "model.safetensors")
    assert read_model(str(model)).sizes(1)[:2] == (2 * 3800, 2 * 20_000)
    (model / "model.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(ConfigError, match="damaged header"):
        read_model(str(model))


def test_what_it_cannot_place_is_named():
    quantisation = {"quant_method": "fp8", "ignored_layers": ["model.layers.0.novel_proj"]}
    config = SMALL | {"model_type": "new", "conv_dim": 3, "quantization_config": quantisation}
    unchecked, unplaced = describe(config)[1]
    assert "model_type new" in unchecked and unchecked.endswith("did not use conv_dim.")
    assert "novel_proj" in unplaced


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_config_is_sized_or_refused_but_never_crashes(kind):
    draw, config = random.Random(kind), SMALL | KINDS[kind] | {"quantization_config": groups()}
    outcomes = set()
    for key in config:
        for value in draw.sample([None, -1, 0, 1.5, "x", [], [[]] * 5, {"a": 1}, True, 10**30], 5):
            try:
                shape = shape_of({**config, "quantization_config": None, key: value})
                assert shape.request_bytes(10) > 0 and msgspec.json.encode(shape)
                outcomes.add("sized")
            except ConfigError:
                outcomes.add("refused")
    assert outcomes == {"sized", "refused"}


def test_todays_models_have_the_sizes_worked_out_for_them(capsys):
    facts = json.loads(data("models/facts.json").read_text())["models"]
    for name, own in facts.items():
        for context in (8192, 32768):
            sizes = plan_json(capsys, data(f"models/{name}"), f"--gpus 1 --context {context}")
            keys = "routed_expert_weight_bytes", "non_expert_weight_bytes"
            wanted = [*(own[key] for key in keys), own[f"request_bytes_at_{context}"]]
            assert list(sizes["model"].values()) == pytest.approx(wanted, rel=0.01), name


@pytest.mark.slow
def test_every_architecture_has_transformers_parameters_or_a_warning():
    import torch
    from transformers import CONFIG_MAPPING, AutoModel

    from tests.sweep.architectures import architectures

    ratios = {}
    for model_type in sorted({x.model_type for x in architectures()}):
        try:
            config = CONFIG_MAPPING[model_type]().get_text_config()
            with torch.device("meta"):
                model = AutoModel.from_config(config)
            shape = shape_of(json.loads(config.to_json_string(use_diff=False)))
        except Exception as error:  # Some default configs are dense, refused or inconsistent.
            print(f"{model_type}: {error!r:.150}")
            continue
        sizes = {name: x.numel() for name, x in model.named_parameters() if "embed_" not in name}
        routed = sum(n for name, n in sizes.items() if ".experts." in name)
        ratios[config.model_type] = (
            shape.expert_bytes / 2 / max(routed, 1),
            shape.dense_parameters / (sum(sizes.values()) - routed),
        )
    print(*ratios.items(), sep="\n")
    wrong = {name for name, own in ratios.items() if own != pytest.approx((1, 1), rel=0.03)}
    assert len(ratios.keys() & CHECKED) >= 20 and not wrong & CHECKED
