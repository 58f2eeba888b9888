"""Split serving against transformers in float32. Start-up is slow, so each case tries several
features at once; `slow` cases try each alone, against the unsplit baseline."""

import json

import numpy as np
import openai
import pytest

from tests.e2e import parity
from tests.integration.servers import DBO, SMALL, Servers

pytestmark = pytest.mark.engine


@pytest.fixture
def servers():
    with Servers() as running:
        yield running


def test_qwen3_moe_2a1f_with_dbo_cutting_through_prefills(servers, checkpoint):
    model = checkpoint("qwen3_moe")
    servers.afd_serve(model, "--attention", 2, "--api-server-count", 2, *DBO, *SMALL)

    # One engine alone, so that its steps are known: a prefill is cut in two, and one decoding
    # request is not. The other engine is idle, and runs no step.
    client = openai.OpenAI(base_url=f"{servers.url}/v1", api_key="none")
    first_engine = {"X-data-parallel-rank": "0"}
    client.completions.create(
        model=str(model), prompt=list(range(3, 40)), max_tokens=3, extra_headers=first_engine
    )
    status = servers.status()
    assert [(e["steps"], e["split_steps"]) for e in status.of("attention")] == [(3, 1), (0, 0)]
    assert status.of("ffn")[0]["tokens"] == 2 * (37 + 2), "warm-up must not be counted"

    servers.assert_matches_transformers(model, engines=2)
    servers.assert_every_rank_worked(2, 1, "local", "split_steps")
    assert servers.get("/metrics").count("afd_attention_split_steps_total{") == 2
    for tiny in ([[5]], [[5, 6]], [[5, 6, 7]], [[5, 6, 7, 8, 9]], [[5], [6], [7]]):
        servers.assert_matches_transformers(model, tiny, new_tokens=3)


def test_deepseek_2a2f_from_existing_launch_lines_with_attention_first(servers, checkpoint):
    model = checkpoint("deepseek_v2_lite")

    def line(role):
        afd = {
            "afd_role": role,
            "afd_connector": "CAMAsyncAFDConnector",
            "afd_port": servers.afd_port,
        }
        flags = ["--data-parallel-size", 2, "--enable-expert-parallel", *DBO, *SMALL]
        return [*flags, "--api-server-count", 1, "--additional-config", json.dumps({"afd": afd})]

    servers.vllm_serve(model, *line("attention"))
    servers.wait(lambda: servers.logged("Waiting for FFN rank 0"))
    servers.vllm_serve(model, *line("ffn"), port=servers.spare_port)
    servers.wait(lambda: servers.healthy() and servers.healthy(servers.spare_port))
    servers.assert_matches_transformers(model, engines=2)
    status = servers.assert_every_rank_worked(2, 2, "collective", "split_steps")
    assert {(entry["mode"], entry["waits"]) for entry in status.of("ffn")} == {("async", 0)}
    assert servers.logged("by the collective transport (Gloo)")


def test_qwen3_6_1a3f_over_the_network_with_dbo_and_small_lanes(servers, checkpoint):
    model = checkpoint("qwen3_6")
    lanes = json.dumps({"afd": {"connector_extra_config": {"lane_tokens": 50}}})
    servers.afd_serve(
        model, "--ffn", 3, "--connector", "network", "--additional-config", lanes,
        "--language-model-only", "--max-num-batched-tokens", 256, *DBO, *SMALL,
    )  # fmt: skip
    servers.assert_matches_transformers(model)
    servers.assert_every_rank_worked(1, 3, "network", "split_steps")
    servers.assert_matches_transformers(model, [[5], [6, 7]], new_tokens=3)


def test_sliding_window_with_tensor_parallel_attention(servers, checkpoint):
    model = checkpoint("mixtral")
    servers.afd_serve(model, "--attention", 2, "-tp", 2, "--max-num-batched-tokens", 128, *SMALL)
    servers.assert_matches_transformers(model)
    servers.assert_every_rank_worked(2, 1, "local")


def test_unsplit_baseline_with_prefix_caching(servers, checkpoint):
    model = checkpoint("deepseek_v2_lite")
    servers.vllm_serve(model, "--enable-prompt-tokens-details", *SMALL)
    servers.wait(servers.healthy)
    longest = max(servers.assert_matches_transformers(model), key=lambda t: t["prompt_length"])
    again = openai.OpenAI(base_url=f"{servers.url}/v1", api_key="none").completions.create(
        model=str(model),
        prompt=longest["tokens"][: longest["prompt_length"]],
        max_tokens=parity.NEW_TOKENS,
        temperature=0,
        extra_body={"return_token_ids": True, "ignore_eos": True},
    )
    assert again.usage.prompt_tokens_details.cached_tokens > 0
    assert again.choices[0].token_ids == longest["tokens"][longest["prompt_length"] :]
    assert not servers.logged("[afd]"), "an unconfigured plugin has nothing to say"


@pytest.mark.slow
def test_one_rank_of_each_kind_with_dbo_and_sampling_options(servers, checkpoint):
    """The short run of `make parity`."""
    model = checkpoint("deepseek_v2_lite")
    servers.afd_serve(model, *DBO, *SMALL)
    first = servers.assert_matches_transformers(model)[1]
    servers.assert_every_rank_worked(1, 1, "local", "split_steps")
    client = openai.OpenAI(base_url=f"{servers.url}/v1", api_key="none")
    prompt, greedy = np.split(first["tokens"], [first["prompt_length"]])

    def tokens(**options):
        body = {"return_token_ids": True, "temperature": 0, "max_tokens": 8, **options}
        answer = client.completions.create(
            model=str(model), prompt=prompt.tolist(), extra_body=body
        )
        return answer.choices[0].token_ids

    assert tokens(ignore_eos=True) == greedy[:8].tolist(), "this time from the prefix cache"
    assert tokens(temperature=2, seed=1) == tokens(temperature=2, seed=1)
    assert tokens(temperature=2, seed=1) != tokens(temperature=2, seed=2)
    assert set(tokens(temperature=2, allowed_token_ids=[7, 9])) <= {7, 9}
    assert len(tokens(logit_bias={"1": 100}, min_tokens=3)) == 4, "token 1 ends a text"
    assert len(set(tokens(logit_bias={"7": 100}))) == 1
    assert len(set(tokens(allowed_token_ids=[*range(10, 18)], repetition_penalty=1e4))) > 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm4_moe"])
def test_other_families_need_no_code_of_their_own(servers, checkpoint, family):
    servers.afd_serve(checkpoint(family), *SMALL)
    servers.assert_matches_transformers(checkpoint(family))
    servers.assert_every_rank_worked(1, 1, "local")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags", "attention", "counter"),
    [
        ("qwen3_moe", DBO, 1, "split_steps"),
        ("glm4_moe", DBO, 1, "split_steps"),
        ("mixtral", ["--attention", 2, "-tp", 2], 2, "steps"),
    ],
)
def test_vllms_transformers_back_end(servers, checkpoint, family, flags, attention, counter):
    model = checkpoint(family)
    servers.afd_serve(model, "--ffn", 2, "--model-impl", "transformers", *flags, *SMALL)
    servers.assert_matches_transformers(model)
    servers.assert_every_rank_worked(attention, 2, "local", counter)
    assert servers.logged("Using Transformers modeling backend")


@pytest.fixture(scope="module")
def baseline(checkpoint):
    with Servers() as plain:
        plain.vllm_serve(checkpoint("qwen3_moe"), *SMALL)
        plain.wait(plain.healthy)
        return parity.collect(plain.url, parity.token_prompts())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "attention", "transport", "counters"),
    [
        pytest.param(DBO, 1, "local", ["split_steps"], id="dbo"),
        pytest.param(["--async"], 1, "local", [], id="async"),
        pytest.param(["--connector", "network"], 1, "network", [], id="network"),
        pytest.param(["--connector", "collective"], 1, "collective", [], id="collective"),
        pytest.param(["-tp", 2], 2, "local", [], id="tp2"),
    ],
)
def test_each_feature_alone_matches_the_unsplit_baseline(
    baseline, servers, checkpoint, flags, attention, transport, counters
):
    servers.afd_serve(checkpoint("qwen3_moe"), *flags, *SMALL)
    result = parity.compare(
        baseline, parity.collect(servers.url, parity.token_prompts()), "float32"
    )
    print(result)
    assert not result.problems and not result.diverged
    status = servers.assert_every_rank_worked(attention, 1, transport, *counters)
    assert status.of("ffn")[0]["mode"] == ("async" if "--async" in flags else "sync")
