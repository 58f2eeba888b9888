"""Flags that cannot work with a model or a device are refused before any rank starts."""

import json

import pytest

from afdserve.backends import devices
from afdserve.backends.devices import Accelerators
from afdserve.launch import checks
from afdserve.vllm_plugin.choices import combinations
from tests.cli.conftest import CONFIG

SIZES = {"num_attention_heads": 4, "num_hidden_layers": 3, "max_position_embeddings": 4096}
FP8 = {"quantization_config": {"quant_method": "fp8"}}
BNB = {"quantization_config": {"quant_method": "bitsandbytes"}}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
CONNECTOR = '--kv-transfer-config {"kv_connector":"NixlConnector"}'
GPUS = 4


@pytest.fixture
def write(model, monkeypatch):
    monkeypatch.setattr(combinations, "has_runner_v1", lambda: True)
    return lambda more: (model / "config.json").write_text(json.dumps(CONFIG | SIZES | more))


@pytest.mark.parametrize(
    ("gpus", "config", "flags", "complaint"),
    [
        (GPUS, {}, "--cpu-offload-gb 4", "Name other weights with --cpu-offload-params"),
        (GPUS, {}, "--cpu-offload-gb 4 --cpu-offload-params q_proj experts", "cannot offload"),
        (GPUS, {}, "--offload-group-size=2 --offload-params mlp", "with --offload-params"),
        (GPUS, {}, "-q fp8", "cannot quantise experts while loading"),
        (GPUS, BNB, "--ffn 2", "Use --ffn 1"),
        (GPUS, {}, "-tp 3", "does not divide the model's 4 attention heads"),
        (GPUS, {}, "--max-model-len 5k", "5000 is beyond the model's 4096 positions"),
        (GPUS, {"first_k_dense_replace": 1}, "--resident-layers 2", "leaves no layer"),
        (GPUS, {}, "-sc.method draft_model -sc.model M", "draft model has routed experts"),
        (GPUS, FP8, "--ffn-devices cpu --load-format pt", "cannot load a quantised checkpoint"),
        (GPUS, {}, "--enable-dbo --enable-lora", "does not work with --enable-lora"),
        (GPUS, {}, "--enable-dbo --runner pooling", "does not work with pooling"),
        (GPUS, {}, "--enable-dbo --kv-transfer-config.kv_connector X", "but NixlConnector"),
        (GPUS, {"index_topk": 8}, "--enable-dbo -sc.method mtp", "beside sparse attention"),
        (GPUS, HYBRID, "--enable-dbo -sc.method mtp", "decoding on a hybrid model"),
        (0, {}, "--quantization awq", "The CPU cannot quantise a model to awq"),
        (0, {}, "--kv-offloading-size 1", "--kv-offloading-size needs a GPU"),
        (0, {}, "--kv-cache-dtype fp8", "no fp8 KV cache"),
        (0, {}, "-sc.method eagle", "no speculative decoding by eagle"),
        (0, HYBRID, "-sc.method mtp", "no speculative decoding on a hybrid model"),
        (0, {"sliding_window": 8}, CONNECTOR, "no KV connector beside a sliding window"),
    ],
)
def test_it_is_refused(write, refusal, monkeypatch, gpus, config, flags, complaint):
    write(config)
    found = Accelerators("gpu" if gpus else "cpu", gpus)
    monkeypatch.setattr(devices, "find_accelerators", lambda: found)
    assert complaint in refusal(f"serve M {flags}")


@pytest.mark.parametrize(
    ("gpus", "config", "flags"),
    [
        (GPUS, {}, "--cpu-offload-gb 4 --cpu-offload-param q_proj mlp.shared_experts"),
        (GPUS, {}, "--attention 0 --cpu-offload-gb 4"),
        (GPUS, FP8, "-q fp8"),
        (GPUS, {}, "-q fp8 --resident-layers all"),
        (GPUS, BNB, ""),
        (GPUS, {}, f"--enable-dbo -sc.method mtp {CONNECTOR} --no-enable-lora"),
        (GPUS, {}, "--ffn-devices cpu --kv-cache-dtype fp8 -sc.method eagle"),
        (GPUS, {}, "--max-model-len 4K -tp 2 --resident-layers 2"),
        (GPUS, {}, '--max-model-len 8k --hf-overrides {"rope_parameters":{"rope_type":"yarn"}}'),
        (GPUS, {}, "--resident-layers 3 -sc.method mtp"),
        (GPUS, {}, "-sc.method draft_model -sc.model elsewhere/dense"),
        (0, {}, "--cpu-offload-gb 4 --kv-cache-dtype auto -sc.method deepseek_mtp"),
        (0, {"sliding_window": 8, "use_sliding_window": False}, CONNECTOR),
        (0, {"sliding_window": 8}, f"{CONNECTOR} --disable-sliding-window"),
    ],
)
def test_its_neighbour_is_passed_on(write, plan, gpus, config, flags):
    write(config)
    assert plan(flags, gpus).ffn


@pytest.mark.parametrize(
    ("backend", "config", "flags", "complaint"),
    [
        ("gpu", {}, "--enable-dbo -sc.method ngram", "on this vLLM's GPU runner"),
        ("gpu", HYBRID, "--enable-dbo", "a hybrid model on this vLLM's GPU runner"),
        ("cpu", {}, "-sc.method ngram", "no speculative decoding with this version"),
        ("npu", {}, "--enable-dbo -sc.method ngram", "sparse attention on Ascend"),
        ("npu", {"index_topk": 8}, "--enable-dbo", "sparse attention on Ascend"),
        ("gpu", {}, "--enable-dbo -cc.cudagraph_copy_inputs true", "cudagraph_copy_inputs. Drop"),
        ("npu", {}, '--additional-config {"mix_placement":true}', "mix_placement cannot work"),
        ("npu", {}, "--attention 2 --ffn 3", "Two ranks are on NPU 0"),
        ("npu", {}, "--connector local", "Ascend has no local connector"),
        ("npu", FP8, "", "no kernel for experts quantised with fp8"),
    ],
)
def test_by_back_end_on_a_newer_vllm(
    write, refusal, monkeypatch, backend, config, flags, complaint
):
    write(config)
    found = Accelerators(backend, 0 if backend == "cpu" else GPUS)
    monkeypatch.setattr(devices, "find_accelerators", lambda: found)
    monkeypatch.setattr(combinations, "has_runner_v1", lambda: False)
    assert complaint in refusal(f"serve M {flags}")


def test_vllms_variable_lifts_the_limit_on_the_context(write, plan, monkeypatch):
    write({})
    monkeypatch.setenv(checks.LONG_CONTEXT, "1")
    assert plan("--max-model-len 5k").attention


def test_vllms_own_cpu_build_is_left_to_judge(write, plan, monkeypatch):
    monkeypatch.setattr(checks, "version", lambda package: "0.26.0+cpu")
    assert plan("--kv-cache-dtype fp8").attention


@pytest.mark.parametrize("flags", ["-q fp8", "--max-model-len 5k"])
def test_an_ffn_rank_alone_refuses_the_same(write, refusal, flags):
    write({})
    assert refusal(f"ffn M {flags}") == refusal(f"serve M {flags}")
