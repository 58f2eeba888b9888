"""Quantised experts and vLLM's own features: a split server against a plain one with like flags.

The cases share nothing, so each can run in a process of its own: `-k fp8_block`, `-k nixl`.
test_variants.py shows that the tolerance catches a wrong expert, scale or KV cache.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from afdserve.vllm_plugin.command_lines import AFD
from tests.conftest import OLDER_VLLM
from tests.e2e import parity
from tests.integration.servers import Servers

pytestmark = [pytest.mark.engine, pytest.mark.gpu]
DEVICE = 0
STEP_TOKENS = 256
FLAGS = [
    "--max-model-len", 1024, "--max-num-seqs", 16, "--max-num-batched-tokens", STEP_TOKENS,
    "--kv-cache-memory-bytes", "64M", "--gpu-memory-utilization", 0.02,
    "--compilation-config", json.dumps({"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}),
]  # fmt: skip
DRAFT_TOKENS = 2
SPECULATION = {
    "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 3},
    "mtp": {},
}
TRITON, MARLIN = ["--moe-backend", "triton"], ["--moe-backend", "marlin"]
# In vLLM 0.26, gpt-oss's own reasoning parser needs tokens that the seeded tokenizer lacks.
NO_HARMONY = [
    "--reasoning-parser",
    "granite",
    "--structured-outputs-config.enable_in_reasoning=true",
] * OLDER_VLLM
# case: (its maker in variants.py with that one's arguments, flags for both, flags for plain vLLM)
QUANTISED = {
    "fp8_block": (["fp8", "block"], [], TRITON),
    "fp8_static": (["fp8", "static"], [], TRITON),
    "fp8_dynamic": (["fp8", "dynamic"], [], TRITON),
    "compressed_fp8": (["fp8_by_channel"], [], []),
    "compressed_int4": (["int4", "compressed"], [], []),
    "awq": (["int4", "awq"], [], []),
    "wna16": (["int4", "awq"], ["--quantization", "moe_wna16"], []),
    "gptq": (["int4", "gptq"], [], []),
    "mxfp4": (["mxfp4"], NO_HARMONY, MARLIN),
}
NEW_TOKENS = 8
"""Few, because FP8's rounding soon tips a near-tie, after which nothing is compared."""
LONG_PROMPTS = [prompt for prompt in parity.token_prompts() if len(prompt) > 64]


class Pair(NamedTuple):
    case: str
    plain: Servers
    split: Servers


def start_split(servers, model, *flags, ffn=1):
    """Unlike `Servers.afd_serve`, this does not wait."""
    where = ["--port", servers.port, "--afd-port", servers.afd_port, "--attention-devices", DEVICE]
    ranks = ["--ffn", ffn, *(["--ffn-devices", DEVICE] if ffn else [])]
    servers.start("afd serve", [*AFD, "serve", model, *where, *ranks, *flags])


def complete(servers, prompt, max_tokens=NEW_TOKENS, **extra):
    """Unlike `parity.collect`, this asks nothing about the prompt, so caches may serve it."""
    client = openai.OpenAI(base_url=f"{servers.url}/v1", api_key="none", max_retries=0)
    return client.completions.create(
        model="", prompt=prompt, max_tokens=max_tokens, temperature=0, logprobs=parity.TOP,
        extra_body={"ignore_eos": True, "return_token_ids": True,
                    "return_tokens_as_token_ids": True, **extra},
    )  # fmt: skip


def continuation(servers, prompt, **extra):
    (choice,) = complete(servers, prompt, **extra).choices
    logprobs = [
        {token.removeprefix("token_id:"): value for token, value in position.items()}
        for position in choice.logprobs.top_logprobs
    ]
    return {"tokens": [prompt[-1], *choice.token_ids], "prompt_length": 1, "logprobs": logprobs}


def metric(servers, name):
    families = text_string_to_metric_families(servers.get("/metrics"))
    return sum(s.value for family in families for s in family.samples if s.name == f"vllm:{name}")


def on_both(pair, ask):
    """At once, because each server's first requests compile kernels."""
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(ask, (pair.plain, pair.split)))


def assert_match(label, expected, actual):
    result = parity.compare(expected, actual, "bfloat16")
    print(f"RESULT {label}: {result}")
    assert not result.problems


@pytest.fixture(scope="module", params=[*QUANTISED, *SPECULATION])
def pair(request, tmp_path_factory):
    from tests.integration import variants

    case, folder = request.param, tmp_path_factory.mktemp("model")
    if case in QUANTISED:
        (make, *arguments), flags, kernel = QUANTISED[case]
        model = getattr(variants, make)(folder, *arguments)
    else:
        settings = {"method": case, "num_speculative_tokens": DRAFT_TOKENS, **SPECULATION[case]}
        model = variants.with_draft_layer(folder)
        flags, kernel = ["--speculative-config", json.dumps(settings)], TRITON
    with Servers(DEVICE) as plain, Servers(DEVICE) as split:
        plain.vllm_serve(model, *FLAGS, *flags, *kernel)
        start_split(split, model, *FLAGS, *flags, ffn=2 if case in QUANTISED else 1)
        split.wait(split.healthy)
        plain.wait(plain.healthy)
        yield Pair(case, plain, split)


def assert_drafts_match(case, plain, split):
    """Drafts never change the output, so only their acceptance shows that they are right."""
    rates = []
    for servers in (plain, split):
        drafted = metric(servers, "spec_decode_num_draft_tokens_total")
        accepted = metric(servers, "spec_decode_num_accepted_tokens_total")
        print(f"RESULT {case}: accepted {accepted} of {drafted} draft tokens")
        assert accepted > 60
        if OLDER_VLLM or case != "ngram":  # vLLM 0.35.0 drafts even where no n-gram matches.
            assert accepted > drafted / 3
        rates.append(accepted / drafted)
    assert rates[1] == pytest.approx(rates[0], rel=0.2)

    status = split.status()
    steps, requests = status.of("attention")[0]["steps"], status.of("ffn")[0]["requests"]
    print(f"RESULT {case}: {requests} FFN requests in {steps} steps")
    # The model has one expert layer, and its MTP layer runs once for each draft token.
    assert round(requests / steps) == (1 + DRAFT_TOKENS if case == "mtp" else 1)


def test_log_probabilities_match_with_chunked_prefill(pair):
    case, plain, split = pair
    prompts = parity.token_prompts()
    assert max(map(len, prompts)) > STEP_TOKENS
    if case == "ngram":  # Back at its prompt's last token, a model repeats what it said then.
        traces, _ = on_both(pair, lambda s: parity.collect(s.url, parity.token_prompts()))
        prompts = [[*t["tokens"], t["tokens"][t["prompt_length"] - 1]] for t in traces]
    new_tokens = NEW_TOKENS if case in QUANTISED else parity.NEW_TOKENS
    traces = on_both(pair, lambda s: parity.collect(s.url, prompts, new_tokens=new_tokens))
    assert_match(case, *traces)
    split.assert_every_rank_worked(1, 2 if case in QUANTISED else 1, "local")
    if case in QUANTISED:
        assert split.status().of("attention")[0]["graph_steps"] > 0
    else:
        assert_drafts_match(case, plain, split)


def test_cached_prefixes_match(pair):
    case, _, split = pair
    on_both(pair, lambda s: [complete(s, prompt, max_tokens=1) for prompt in LONG_PROMPTS])
    hits = metric(split, "prefix_cache_hits_total")
    traces = on_both(pair, lambda s: [continuation(s, prompt) for prompt in LONG_PROMPTS])
    assert_match(f"{case}, cached", *traces)
    assert metric(split, "prefix_cache_hits_total") - hits > sum(map(len, LONG_PROMPTS)) / 2


def test_structured_output_matches(pair):
    form = {"structured_outputs": {"regex": "(t[5-8][0-9]{0,2}){20}"}}
    traces = on_both(pair, lambda s: [continuation(s, prompt, **form) for prompt in LONG_PROMPTS])
    assert_match(f"{pair.case}, structured", *traces)
    for trace in traces[1]:
        assert all(str(token)[0] in "5678" for token in trace["tokens"][1:])


@pytest.mark.parametrize("connector", ["nixl", "files"])
def test_prefill_and_decode_on_two_servers_that_share_an_ffn_rank(connector, tmp_path, monkeypatch):
    from tests.integration import variants

    model = variants.attentive(tmp_path / "model")
    transfer = {
        "nixl": {"kv_connector": "NixlConnector"},
        "files": {
            "kv_connector": "ExampleConnector",
            "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "kv")},
        },
    }[connector]
    # The example connector stores a prompt only if one step holds all of it.
    prompts = [prompt[:200] for prompt in LONG_PROMPTS]
    flags = [*FLAGS, "--kv-transfer-config", json.dumps({**transfer, "kv_role": "kv_both"})]
    monkeypatch.setenv("UCX_TLS", "tcp,self,cuda_copy")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")
    with Servers(DEVICE) as plain, Servers(DEVICE) as prefill, Servers(DEVICE) as decode:
        plain.vllm_serve(model, *FLAGS, *TRITON)
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(prefill.spare_port))
        start_split(prefill, model, *flags)
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(decode.spare_port))
        start_split(
            decode, model, "--ffn-endpoints", f"127.0.0.1:{prefill.afd_port}", *flags, ffn=0
        )
        for servers in (prefill, decode, plain):
            servers.wait(servers.healthy)

        replies = [
            complete(prefill, prompt, 1, kv_transfer_params={"do_remote_decode": True})
            for prompt in prompts
        ]
        before = prefill.status().of("ffn")[0]["tokens"]
        traces = [
            continuation(decode, prompt, kv_transfer_params=reply.kv_transfer_params)
            for prompt, reply in zip(prompts, replies, strict=True)
        ]
        assert_match(connector, [continuation(plain, prompt) for prompt in prompts], traces)

        total = sum(map(len, prompts))
        received = metric(decode, "external_prefix_cache_hits_total")
        computed = (prefill.status().of("ffn")[0]["tokens"] - before) / 2  # Two expert layers.
        print(f"RESULT {connector}: {received} of {total} tokens received, {computed} computed")
        assert received > 0.9 * total and 0 < computed < 0.2 * total
