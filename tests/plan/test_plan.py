import json
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

from afdserve import cli
from afdserve.plan.costs import GIB, GPUS, Costs, Tuning
from afdserve.plan.fit import measurements
from afdserve.plan.layouts import Search
from afdserve.plan.profile import read_profile
from afdserve.plan.shape import shape_of

QWEN3_30B = {
    "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128,
    "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
    "moe_intermediate_size": 768, "vocab_size": 151936,
}  # fmt: skip
DEEPSEEK_V3 = {
    "hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128, "q_lora_rank": 1536,
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "first_k_dense_replace": 3, "intermediate_size": 18432, "n_routed_experts": 256,
    "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    "vocab_size": 129280, "quantization_config": {"quant_method": "fp8"},
}  # fmt: skip
QWEN3_6 = {
    "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16, "head_dim": 256,
    "num_key_value_heads": 2, "attn_output_gate": True, "vocab_size": 248320,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "num_experts": 256, "num_experts_per_tok": 8,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
}  # fmt: skip


def costs(config, context=8192, gbps=400):
    return Costs(shape_of(config), GPUS["h100"], context, 8, gbps)


@pytest.mark.parametrize(
    ("config", "billions", "request_mib"),
    [(QWEN3_30B, 30.5, 768), (DEEPSEEK_V3, 671, 549), (QWEN3_6, 35, 160 + 60)],
)
def test_parameters_match_the_published_counts(config, billions, request_mib):
    shape = shape_of(config)
    experts = shape.expert_layers * shape.experts * shape.expert_parameters
    total = shape.dense_parameters + 2 * shape.embedding_parameters + experts
    assert total / 1e9 == pytest.approx(billions, rel=0.01)
    assert costs(config).request_bytes(1) == request_mib << 20


def test_other_names_for_the_same_sizes_give_the_same_shape():
    names = {
        "first_k_dense_replace": "num_dense_layers", "n_shared_experts": "num_shared_experts",
        "n_routed_experts": "moe_num_experts", "num_experts_per_tok": "moe_k",
    }  # fmt: skip
    renamed = {names.get(key, key): value for key, value in DEEPSEEK_V3.items()}
    assert shape_of(renamed) == shape_of(DEEPSEEK_V3)


def test_latent_attention_gains_no_cache_from_tensor_parallelism():
    assert costs(DEEPSEEK_V3).request_bytes(8) == costs(DEEPSEEK_V3).request_bytes(1)
    assert costs(QWEN3_30B).request_bytes(8) == costs(QWEN3_30B).request_bytes(1) / 4


@pytest.mark.parametrize("config", [QWEN3_30B, DEEPSEEK_V3, QWEN3_6])
def test_every_layout_keeps_to_the_gpus_the_memory_and_the_latency(config):
    search = Search(costs(config), 32, 0.05)
    assert search.split() and search.plain()
    for layout in search.split() + search.plain():
        assert layout.attention + layout.ffn == 32 and layout.tpot_ms <= 50
        assert max(layout.attention_gib, layout.ffn_gib) * GIB < 0.9 * GPUS["h100"].memory


def test_a_slower_network_or_a_tighter_limit_never_helps():
    def best(gbps, tpot_s):
        return Search(costs(QWEN3_30B, gbps=gbps), 16, tpot_s).split()[0].tokens_per_gpu_s

    assert best(400, 0.05) > best(25, 0.05) and best(400, 0.05) > best(400, 0.02)


@pytest.fixture
def plan(tmp_path, capsys):
    def run(config, line, encoding="utf-8"):
        text = config if isinstance(config, str) else json.dumps(config, indent=1)
        (tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
        status = cli.main(["plan", str(tmp_path), *line.split()])
        return status, "".join(capsys.readouterr())

    return run


def test_json_is_versioned_ranked_and_the_same_however_the_file_was_saved(plan):
    status, text = plan({"text_config": QWEN3_6}, "--gpus 16 --json")
    result = json.loads(text)
    rates = [layout["tokens_per_gpu_s"] for layout in result["afd"]]
    assert (status, result["version"], result["projected"]) == (0, 1, True)
    assert rates == sorted(rates, reverse=True) and {x["dbo"] for x in result["afd"]} == {
        True,
        False,
    }
    for encoding in ("utf-8-sig", "utf-16"):
        assert plan(QWEN3_6, "--gpus 16 --json", encoding)[1] == text


@pytest.mark.parametrize(
    ("config", "line", "status", "says"),
    [
        (QWEN3_30B, "--gpus 1", 0, "Use plain vLLM: no split layout fits."),
        (QWEN3_30B, "--gpus 2", 0, "Plain vLLM wins"),
        (DEEPSEEK_V3, "--gpus 4", 1, "Nothing fits."),
        (QWEN3_30B, "--gpus 0", 2, "--gpus must be above 0"),
        (QWEN3_30B, "--gpus 8 --tpot-ms nan", 2, "--tpot-ms must be above 0"),
        (QWEN3_30B, "--gpus 8 --plot x.png", 2, "Name the file x.svg"),
        ({"num_experts": 0, "hidden_size": 64}, "--gpus 8", 2, "dense model"),
        ({**QWEN3_30B, "hidden_size": "big"}, "--gpus 8", 2, "hidden_size is 'big'"),
        ({"num_experts": 8}, "--gpus 8", 2, "has no hidden_size"),
        ({**QWEN3_30B, "layer_types": ["conv"] * 48}, "--gpus 8", 2, "no model of conv layers"),
        ({**QWEN3_30B, "attn_layer_period": 8}, "--gpus 8", 2, "no model of attn_layer_period"),
        ({"ffn_config": {"moe_num_experts": 4}}, "--gpus 8", 2, "no model of ffn_config"),
        ({**QWEN3_30B, "num_experts": 4}, "--gpus 8", 2, "to 8 of 4 experts"),
        ({**QWEN3_30B, "num_dense_layers": 48}, "--gpus 8", 2, "no layer of this model"),
        ({**QWEN3_30B, "quantization_config": "awq"}, "--gpus 8", 2, "not awq"),
        ({**QWEN3_30B, "max_position_embeddings": 4096}, "--gpus 8", 0, "beyond the 4096"),
        ({**QWEN3_6, "vision_config": {}}, "--gpus 8", 0, "--language-model-only"),
        (QWEN3_30B, "--gpus 32 --network-gbps 1", 0, "such servers"),
        ("[1", "--gpus 8", 2, "Cannot read"),
    ],
)
def test_verdicts_and_mistakes(plan, config, line, status, says):
    got, text = plan(config, line)
    assert got == status and says in text


def test_the_plot_has_a_point_for_each_layout(plan, tmp_path):
    _, text = plan(QWEN3_30B, f"--gpus 8 --json --plot {tmp_path}/sweep.svg")
    points = ElementTree.parse(tmp_path / "sweep.svg").findall("{*}circle")
    assert len(points) == len(json.loads(text)["afd"]) > 4


PROFILES = Path(__file__).parents[2] / "benchmarks/profiles"
FITTED_ON = ("context 64", "context 4096", "tokens 64")


@pytest.mark.parametrize("name", ["attention", "ffn-other-sizes"])
def test_steps_are_predicted_at_sizes_that_were_not_fitted(name):
    found = measurements(read_profile(PROFILES / f"{name}.json"), name, GPUS["h100"])
    unseen = [x for x in found if not x.name.endswith(FITTED_ON)]
    assert len(unseen) >= 12
    assert {x.name: x.error(Tuning()) for x in unseen if abs(x.error(Tuning())) > 0.15} == {}


def test_a_profile_of_a_slower_engine_lowers_the_projection(plan, tmp_path):
    def best(slower, encoding="utf-8"):
        profile = json.loads((PROFILES / "attention.json").read_text())
        for row in profile["rows"]:
            row |= {key: value * slower for key, value in row.items() if key.endswith("_ms")}
        (tmp_path / "profile.json").write_text(json.dumps(profile), encoding=encoding)
        result = json.loads(
            plan(QWEN3_30B, f"--gpus 8 --json --profile {tmp_path}/profile.json")[1]
        )
        assert result["fit"]["largest_error"] < min(0.15, result["fit"]["largest_error_before"])
        return result["plain"][0]["tokens_per_gpu_s"]

    assert best(1.5) == pytest.approx(best(1) / 1.5, rel=0.1)
    assert best(1, "utf-16") == best(1)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"version": 2}, "Upgrade afdserve"),
        ({"version": None}, "is not a profile of version 1"),
        ({"kind": "serve"}, "The planner takes one of attention, experts, ffn"),
        ({"shape": {}}, "missing required field"),
        ({"rows": []}, "missing or damaged"),
        ({"kind": "experts", "rows": [{"tokens": 1, "routing": "skewed"}]}, "--routing uniform"),
        ({"rows": [{"batch": 1, "context": 8, "plain_ms": "slow"}]}, "missing or damaged"),
        ({"rows": [{"batch": 1, "context": 8, "plain_ms": -1}]}, "missing or damaged"),
    ],
)
def test_unusable_profiles_are_refused(plan, tmp_path, change, says):
    profile = json.loads((PROFILES / "attention.json").read_text()) | change
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    status, text = plan(QWEN3_30B, f"--gpus 8 --profile {tmp_path}/profile.json")
    assert status == 2 and says in text
