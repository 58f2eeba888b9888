"""vLLM's flags that touch weights, processes or the runner, several to a server."""

import json
import math
import shutil
import urllib.request
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from tests.e2e import parity
from tests.integration.oracle import transformers_traces
from tests.integration.servers import SMALL, Servers

pytestmark = [pytest.mark.engine, pytest.mark.slow]
MINOR = int(version("vllm").split(".")[1])
PROMPT = parity.token_prompts()[1]
SINCE = {"--shuffle-safetensors-files": 35, "--release-weight-page-cache": 36}


class Extension:
    """For --worker-extension-cls."""


@pytest.fixture
def servers():
    with Servers() as running:
        yield running


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("mixtral"), tmp_path / "model")


def serve(servers, model, line, *flags, dtype="float32"):
    servers.afd_serve(model, *SMALL, "--dtype", dtype, *line.split(), *flags)


def post(servers, path, **body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(servers.url + path, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=300) as reply:
        return json.load(reply)


def complete(servers, prompt=PROMPT, **options):
    body = {"max_tokens": 4, "temperature": 0, "logprobs": 0, "ignore_eos": True, **options}
    return post(servers, "/v1/completions", prompt=prompt, return_token_ids=True, **body)


def assert_matches(servers, model, dtype):
    served = parity.collect(servers.url, parity.token_prompts())
    result = parity.compare(transformers_traces(model, served), served, dtype)
    print(result)
    assert not result.problems
    assert all(entry["tokens"] for entry in servers.status().of("ffn"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_flags_for_the_model_and_its_workers(servers, checkpoint, copy, monkeypatch, dtype):
    """Only the flags together describe the model, so each side must get them all."""
    config = json.loads((copy / "config.json").read_text())
    (elsewhere := copy.parent / "config").mkdir()
    (elsewhere / "config.json").write_text(json.dumps({**config, "num_experts_per_tok": 1}))
    (copy / "config.json").write_text(json.dumps({**config, "intermediate_size": 32}))
    classes = {"MixtralForCausalLM": "vllm.model_executor.models.mixtral:MixtralForCausalLM"}
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1" if MINOR == 26 else "0")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    line = f"""
        --ffn 2 --hf-config-path {elsewhere} --hf-overrides {{"num_experts_per_tok":2}}
        --config-format hf --model-impl vllm --runner generate --convert none --trust-remote-code
        --revision main --code-revision main --download-dir {elsewhere} --ignore-patterns *.bin
        --load-format safetensors --safetensors-load-strategy prefetch --no-use-tqdm-on-load
        --safetensors-prefetch-num-threads 1 --safetensors-prefetch-block-size 4K
        --enable-expert-parallel --enable-ep-weight-filter --expert-placement-strategy round_robin
        --all2all-backend deepep_low_latency --kernel-config {{"moe_backend":"triton"}}
        --distributed-executor-backend {"mp" if dtype == "float32" else "uni"}
        --data-parallel-backend mp --max-parallel-loading-workers 1 --async-scheduling
        --worker-cls afdserve.vllm_plugin.cpu.worker.PortableCpuWorker
        --worker-extension-cls tests.integration.test_flags.Extension
    """
    newer = [flag for flag, minor in SINCE.items() if minor <= MINOR]
    serve(servers, copy, line, "--model-class-overrides", json.dumps(classes), *newer, dtype=dtype)
    assert_matches(servers, checkpoint("mixtral"), dtype)


@pytest.mark.parametrize(
    ("name", "file", "line", "dtype"),
    [
        (
            "hf",
            "pytorch_model.bin",
            '--model-loader-extra-config {"enable_multithread_load":true}',
            "bfloat16",
        ),
        ("pt", "weights.pt", "--pt-load-map-location cpu", "float32"),
        ("mistral", "consolidated.safetensors", "", "float32"),
        ("runai_streamer", "model.safetensors", "", "bfloat16"),
    ],
)
def test_load_formats(servers, checkpoint, copy, name, file, line, dtype):
    if name == "runai_streamer":
        pytest.importorskip("runai_model_streamer")
    weights = {key: value.clone() for key, value in load_file(copy / "model.safetensors").items()}
    (copy / "model.safetensors").unlink()
    (save_file if file.endswith(".safetensors") else torch.save)(weights, copy / file)
    serve(servers, copy, f"--load-format {name} {line}", dtype=dtype)
    assert_matches(servers, checkpoint("mixtral"), dtype)


def test_dummy_weights_need_no_file(servers, copy):
    (copy / "model.safetensors").unlink()
    serve(servers, copy, "--load-format dummy", dtype="bfloat16")
    scores = complete(servers)["choices"][0]["logprobs"]["token_logprobs"]
    assert scores == pytest.approx([-math.log(parity.VOCABULARY)] * 4, abs=0.1)
    assert servers.status().of("ffn")[0]["tokens"]


@pytest.mark.parametrize("conversion", ["embed", "classify"])
def test_a_conversion_for_pooling(servers, checkpoint, copy, conversion):
    weights = load_file(copy / "model.safetensors")
    model = AutoModel.from_pretrained(checkpoint("mixtral"), dtype=torch.float32)
    expected = model(torch.tensor([PROMPT])).last_hidden_state[0, -1].detach()
    if conversion == "classify":
        score = weights.pop("lm_head.weight")[:2].clone()
        save_file({**weights, "score.weight": score}, copy / "scored")
        (copy / "scored").replace(copy / "model.safetensors")
        expected = score.float() @ expected
    pooler = '--pooler-config {"pooling_type":"LAST","use_activation":false}'
    serve(servers, copy, f"--runner pooling --convert {conversion} {pooler}")
    answer = post(servers, "/pooling", input=PROMPT, task=conversion, model=str(copy))
    assert answer["data"][0]["data"] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.older_vllm("the newer CPU runner refuses it")
def test_routed_experts_are_returned(servers, checkpoint):
    serve(servers, checkpoint("qwen3_moe"), "--enable-return-routed-experts")
    assert complete(servers)["choices"][0]["routed_experts"]


def test_a_cached_prefix_of_linear_attention_in_bfloat16(servers, checkpoint):
    """The cache must hold the state at the end of the prefix, which lies inside a prefill."""
    model, prompt = checkpoint("qwen3_6"), (parity.token_prompts()[9] * 3)[:1000]
    line = "--enable-prefix-caching --language-model-only --enable-prompt-tokens-details"
    serve(servers, model, line, dtype="bfloat16")
    first, again = complete(servers, prompt), complete(servers, prompt)
    cached = again["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0
    # Just past the prefix, a wrong state has not faded yet.
    short = prompt[: cached + 2]
    answers = complete(servers, short), complete(servers, short, cache_salt="other")
    assert [a["usage"]["prompt_tokens_details"]["cached_tokens"] for a in answers] == [cached, 0]
    hit, miss = (a["choices"][0]["logprobs"]["token_logprobs"][0] for a in answers)
    assert hit == pytest.approx(miss, abs=0.05)

    greedy = first["choices"][0]["token_ids"][0]
    for only_the_best in ({"top_k": 1}, {"top_p": 1e-6}):
        sampled = complete(servers, prompt, temperature=2, **only_the_best)
        assert sampled["choices"][0]["token_ids"][0] == greedy
