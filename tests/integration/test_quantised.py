"""Servers with quantised experts in host memory, against transformers on the dequantised twin."""

import json
import re

import pytest
import torch

from tests.e2e import parity
from tests.e2e.checkpoints import make_checkpoint
from tests.integration import variants
from tests.integration.oracle import transformers_traces
from tests.integration.servers import SMALL, Servers
from tests.integration.test_gpu_features import FLAGS, NO_HARMONY
from tests.integration.test_speculation import drafted_and_accepted, speculation
from tests.quantised import checkpoints
from tests.quantised.writers import LAYOUTS

pytestmark = pytest.mark.engine
PROMPTS = parity.token_prompts()[:4]
NEW_TOKENS = 4
ROOMS = ("0", "20%", "100%")
QUICK = [(layout, "20%") for layout in ("compressed_mixed", "awq", "gptq_act_order", "mxfp4")]
"""Between them, every reader and every packed format."""
ALL = [(layout, room) for layout, _ in QUICK for room in ROOMS]
ALL += [(layout, "20%") for layout in LAYOUTS if layout not in checkpoints.MIXED]
ON_GPU = (
    "fp8_block", "fp8_tensor", "compressed_fp8_channel", "awq", "gptq", "compressed_int4", "mxfp4",
    "compressed_nvfp4", "modelopt_nvfp4",
)  # fmt: skip
"""There vLLM's own methods load the dense layers."""


def flags_for(layout):
    return NO_HARMONY if layout == "mxfp4" else []


def assert_matches(servers, twin, dtype="float32"):
    served = parity.collect(servers.url, PROMPTS, new_tokens=NEW_TOKENS)
    result = parity.compare(transformers_traces(twin, served), served, dtype)
    print(f"RESULT {result}")
    assert not result.problems and not servers.logged("is dequantised")
    return served


def assert_picks_were_shared(servers, room):
    """Whether some are fetched depends on measured rates."""
    (entry,) = servers.status().of("attention")
    assert bool(entry["resident_picks"]) == (room != "0")
    assert bool(entry["sent_picks"]) == (room != "100%")


@pytest.mark.parametrize(
    ("layout", "room"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in ALL if case not in QUICK)],
)
def test_a_cpu_answers_like_the_twin_and_unlike_one_with_a_wrong_scale(tmp_path, layout, room):
    model, twin = checkpoints.make(layout, tmp_path)
    with Servers() as servers:
        servers.afd_serve(model, "--resident-experts", room, *SMALL, *flags_for(layout))
        served = assert_matches(servers, twin)
        assert_picks_were_shared(servers, room)
    for layer in range(len(checkpoints.MIXED) if layout == "compressed_mixed" else 1):
        wrong = checkpoints.with_a_wrong_scale(twin, layer, tmp_path / f"wrong{layer}")
        result = parity.compare(transformers_traces(wrong, served), served, "float32")
        assert result.worst > parity.TOLERANCE["float32"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["compressed_mixed", "mxfp4"])
def test_shards_and_tensor_parallel_attention(tmp_path, layout):
    model, twin = checkpoints.make(layout, tmp_path)
    with Servers() as servers:
        layers = ["--resident-layers", 1]
        servers.afd_serve(model, "--ffn", 2, "-tp", 2, *layers, *SMALL, *flags_for(layout))
        assert_matches(servers, twin)
        servers.assert_every_rank_worked(2, 2, "local")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "flags"),
    [("compressed_mixed", []), ("mxfp4", NO_HARMONY), ("awq", ["--quantization", "awq_marlin"])],
)
def test_unsplit(tmp_path, layout, flags):
    model, twin = checkpoints.make(layout, tmp_path)
    with Servers() as servers:
        servers.vllm_serve(model, *SMALL, *flags)
        servers.wait(servers.healthy)
        assert_matches(servers, twin)


def in_gptq(original):
    """Its groups are wider than the mini checkpoints' experts."""
    writer, settings = LAYOUTS["gptq_act_order"]
    matrices = re.compile(r"layers.*((?<!eh)_proj(_qkv|_z|_with_mqa)?|\.w[123])\.weight$")
    return checkpoints.quantised(original, settings, lambda name: matrices.search(name) and writer)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["deepseek_v2_lite", "qwen3_6", "mixtral"])
def test_other_architectures(tmp_path, architecture):
    model, twin = in_gptq(make_checkpoint(architecture, tmp_path / "twin"))
    with Servers() as servers:
        servers.afd_serve(model, "--ffn", 2, "--language-model-only", *SMALL)
        assert_matches(servers, twin)


@pytest.mark.slow
@pytest.mark.older_vllm("later ones do not speculate without Triton")
def test_a_quantised_mtp_layer_drafts_as_its_twin_does(tmp_path):
    counts = []
    for model in in_gptq(variants.with_draft_layer(tmp_path / "twin")):
        with Servers() as servers:
            servers.afd_serve(model, *speculation("mtp"), *SMALL)
            parity.collect(servers.url, PROMPTS)
            counts.append(drafted_and_accepted(servers))
    print(f"RESULT {counts}")
    assert counts[0] == counts[1] and counts[0][1] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype"), [("model", "float16"), ("model", "bfloat16"), ("twin", "bfloat16")]
)
def test_sixteen_bit_rows(tmp_path, kind, dtype):
    """In 16 bits, unquantised experts load straight into the host copy too."""
    twins = checkpoints.make("awq", tmp_path)
    model, twin = getattr(twins, kind), twins.twin
    with Servers() as servers:
        servers.afd_serve(model, "--resident-experts", "20%", *SMALL, "--dtype", dtype)
        assert_matches(servers, twin, dtype)


@pytest.mark.slow
def test_modelopts_settings_in_a_file_of_their_own(tmp_path):
    model, twin = checkpoints.make("modelopt_nvfp4", tmp_path)
    with variants.edited(model) as (tensors, config):
        del config["quantization_config"]
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.5)
    inner = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    settings = {"producer": {"name": "modelopt"}, "quantization": inner}
    (model / "hf_quant_config.json").write_text(json.dumps(settings))
    with Servers() as servers:
        servers.afd_serve(model, *SMALL)
        assert_matches(servers, twin)


@pytest.mark.gpu
@pytest.mark.parametrize("room", ROOMS)
@pytest.mark.parametrize("layout", ON_GPU)
def test_a_gpu_answers_like_the_twin(tmp_path, layout, room):
    """test_variants.py shows that bfloat16's tolerance catches an expert with another's scales."""
    model, twin = checkpoints.make(layout, tmp_path)
    with Servers(0) as servers:
        memory = ["--ffn-devices", "cpu", "--resident-experts", room]
        servers.afd_serve(model, *memory, *FLAGS, *flags_for(layout))
        assert_matches(servers, twin, "bfloat16")
        assert_picks_were_shared(servers, room)
