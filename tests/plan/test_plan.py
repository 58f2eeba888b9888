import json
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

from afdserve import cli
from afdserve.plan.costs import GIB, Costs, Work
from afdserve.plan.gpus import GPUS, key_of
from afdserve.plan.load import Load, furthest_position
from afdserve.plan.plain import BY_PICK, Plain
from afdserve.plan.shape import shape_of
from afdserve.plan.split import Pool, Split
from afdserve.plan.tuning import DEFAULT_TUNING
from tests.plan.configs import DEEPSEEK_V3, KINDS, QWEN3_6, QWEN3_30B, SMALL, data, plan_json

EIGHT_BITS = {"quant_method": "gptq", "bits": 8, "group_size": 128}


@pytest.fixture
def best(folder, capsys):
    return lambda side, line, config=QWEN3_30B: plan_json(capsys, folder(config), line)[side][0]


@pytest.mark.parametrize("phase", ["decode", "both"])
@pytest.mark.parametrize("config", [QWEN3_30B, DEEPSEEK_V3, QWEN3_6])
def test_every_layout_keeps_to_the_gpus_the_memory_and_the_latency(folder, capsys, config, phase):
    result = plan_json(capsys, folder(config), f"--gpus 24 --tpot-ms 80 --phase {phase}")
    assert result["afd"] and result["plain"]
    for x in result["afd"] + result["plain"]:
        assert x["attention"] + x["ffn"] == 24 or (x["prefill_gpus"] and x["attention"] < 24)
        assert max(x["attention_gib"], x["ffn_gib"]) * GIB < 0.9 * GPUS["h100"].memory
        assert x["tpot_ms"] <= 80


@pytest.mark.parametrize(
    ("side", "line", "worse"),
    [
        ("afd", "--gpus 16 --gpus-per-host 1", "--network-gbps 25"),
        ("afd", "--gpus 8", "--tpot-ms 20"),
        ("afd", "--gpus 8 --kv-cache-dtype fp8", "--kv-cache-dtype auto"),
        ("afd", "--gpus 8", "--max-batch 8"),
        ("afd", "--gpus 1 --gpu rtx4090 --hit-rate 90%", "--hit-rate 0.5"),
        ("afd", "--gpus 1 --gpu rtx5090", "--cores-rate 40"),
        ("plain", "--gpus 8 --spread 0", "--spread 2"),
        ("plain", "--gpus 8", "--phase both"),
    ],
)
def test_what_should_cost_tokens_does(best, side, line, worse):
    assert best(side, line)["tokens_per_gpu_s"] > best(side, f"{line} {worse}")["tokens_per_gpu_s"]


def test_an_nvlink_rack_and_overlap_speed_up_plain_vllm():
    def seconds(card, dbo=False):
        costs = Costs(shape_of(DEEPSEEK_V3), card, 2000, 4, 200)
        return Plain(costs, 1, 64, dbo, BY_PICK).step(Work(256, 2000), 256).seconds

    hosts = GPUS["gb200"]._replace(per_rack=0)
    assert seconds(GPUS["gb200"]) < seconds(hosts) / 2 and seconds(hosts, True) < seconds(hosts)


def test_uneven_prompts_hold_up_engines_in_lockstep_and_not_async_ones():
    costs = Costs(shape_of(QWEN3_30B), GPUS["h100"], 16384, 8, 400)
    load, pool = Load(16384, 1, "prefill", spread=1), Pool(costs, 2, 6, is_far=False)
    waiting, free = (load.run(Split(costs, 1, 6, pool=pool, is_async=x)) for x in (False, True))
    assert free.rate > 1.5 * waiting.rate
    assert load.run(Plain(costs, 1, 8)).rate < 0.6 * 8 * load.run(Plain(costs, 1, 1)).rate
    # The mean position of a token is half the mean prompt, times 1 + spread squared.
    assert furthest_position(1000, 0.5, 256, 1) == pytest.approx(625, rel=0.03)


def test_far_ranks_share_a_lanes_matrices_and_fp8_rows_travel_as_they_are():
    def split(config, ranks):
        costs = Costs(shape_of(config), GPUS["h100"], 4096, 8, 400)
        return Split(costs, 1, 16, pool=Pool(costs, ranks, 16, is_far=True))

    assert split(QWEN3_30B, 64).held_bytes(64) == split(QWEN3_30B, 8).held_bytes(64)
    fp8 = QWEN3_30B | {"quantization_config": {"quant_method": "fp8"}}
    wide, narrow = (split(x, 8).layer(64).links - DEFAULT_TUNING.relay_s for x in (QWEN3_30B, fp8))
    assert narrow / wide == pytest.approx((2112 + 4096) / 8192)


def test_unlike_cards_are_ranked_by_their_cost(folder, capsys):
    line = "--gpus 16 --gpu h20 --price 1 --ffn-gpu h100 --ffn-price"
    result = plan_json(capsys, folder(QWEN3_30B), f"{line} 3")
    split = result["afd"][0]
    an_hour = 16 * split["tokens_per_gpu_s"] * 3600 / 1e6
    assert split["cost_per_million"] == pytest.approx(
        (split["attention"] + 3 * split["ffn"]) / an_hour
    )
    assert result["plain"][0]["name"].endswith("on H20") and "for the cost" in result["verdict"]
    assert plan_json(capsys, folder(QWEN3_30B), f"{line} 1")["plain"][0]["name"].endswith("on H100")


def test_resident_experts_beat_vllms_offload_and_need_the_hosts_memory(folder, capsys):
    line = "--gpus 1 --gpu rtx4090 --tpot-ms 200"
    result = plan_json(capsys, folder(QWEN3_30B), line)
    assert "AFD beats" in result["verdict"] and "--cpu-offload-gb" in result["plain"][0]["flags"]
    assert result["afd"][0]["host_gib"] == 54
    short = plan_json(capsys, folder(QWEN3_30B), f"{line} --host-gib 46")
    assert short["afd"][0]["host_gib"] == 45 and "--resident-layers 8" in short["launch"]
    assert plan_json(capsys, folder(QWEN3_30B), f"{line} --host-gib 16")["afd"] == []


@pytest.mark.parametrize(
    ("phase", "older_vllm", "overlaps"),
    [("decode", True, {False, True}), ("decode", False, {False}), ("prefill", True, {False})],
)
def test_overlap_where_steps_are_cut_only_between_requests(
    folder, capsys, monkeypatch, phase, older_vllm, overlaps
):
    monkeypatch.setattr("afdserve.plan.search.has_runner_v1", lambda: older_vllm)
    result = plan_json(capsys, folder(SMALL | KINDS["sparse"]), f"--gpus 4 --phase {phase}")
    assert {x["dbo"] for x in result["afd"]} == overlaps


def test_json_is_versioned_ranked_and_the_same_however_the_file_was_saved(plan):
    status, text = plan(QWEN3_30B, "--gpus 16 --json")
    result = json.loads(text)
    rates = [layout["tokens_per_gpu_s"] for layout in result["afd"]]
    assert (status, result["version"], result["projected"]) == (0, 1, True)
    assert rates == sorted(rates, reverse=True) and {x["dbo"] for x in result["afd"]} == {0, 1}
    for encoding in ("utf-8-sig", "utf-16"):
        assert plan(QWEN3_30B, "--gpus 16 --json", encoding)[1] == text


def test_the_models_sizes_are_printed_even_when_nothing_fits(plan):
    status, text = plan(DEEPSEEK_V3, "--gpus 4 --json")
    sizes = json.loads(text)["model"]
    assert status == 1 and list(sizes) == ["expert_bytes", "other_bytes", "request_bytes"]
    assert (sizes["expert_bytes"], sizes["request_bytes"]) == (58 * 768 * 7168 * 2048, 549 << 20)


@pytest.mark.parametrize(
    ("config", "line", "status", "says"),
    [
        (QWEN3_30B, "--gpus 4", 0, "Plain vLLM wins"),
        (QWEN3_30B, "--gpus 1 --gpu RTX-4090", 0, "With plain vLLM, one request would take"),
        (DEEPSEEK_V3, "--gpus 4", 1, "Nothing fits."),
        (QWEN3_30B | {"quantization_config": EIGHT_BITS}, "--gpus 1", 0, "into host memory"),
        (QWEN3_30B, "", 2, "give MODEL and --gpus"),
        (QWEN3_30B, "--gpus 0", 2, "--gpus must be above 0"),
        (QWEN3_30B, "--gpus 8 --tpot-ms nan", 2, "--tpot-ms must be above 0"),
        (QWEN3_30B, "--gpus 8 --plot x.png", 2, "Name the file x.svg"),
        (QWEN3_30B, "--gpus 8 --gpu rtx409", 2, "Did you mean 'rtx4090'"),
        (QWEN3_30B, "--gpus 8 --ffn-gpu h20", 2, "Give --price and --ffn-price"),
        (QWEN3_30B, "--gpus 8 --ffn-price 2", 2, "Add --ffn-gpu"),
        (QWEN3_30B, "--gpus 8 --hit-rate 80", 2, "from 0 to 1"),
        (QWEN3_30B, "--gpus 8 --phase both --context 100", 2, "above half of --output"),
        (QWEN3_30B, "--gpus 8 --layout 7A2F", 2, "No layout called '7A2F' fits"),
        (QWEN3_30B, "--gpus 8 --phase prefill --layout 5A3F", 0, "To start 5A3F, DBO, async"),
        (QWEN3_30B, "--gpus 16 --hosts one", 2, "this layout needs 2"),
        (QWEN3_30B, "--check points.json", 2, "--check takes --models"),
        ({"num_experts": 0, "hidden_size": 64}, "--gpus 8", 2, "dense model"),
        ({**QWEN3_30B, "hidden_size": "big"}, "--gpus 8", 2, "hidden_size is 'big'"),
        ({"num_experts": 8}, "--gpus 8", 2, "has no hidden_size"),
        ({**SMALL, "layer_types": ["conv"] * 4}, "--gpus 8", 2, "no model of conv layers"),
        ({**SMALL, "layer_types": ["mamba"]}, "--gpus 8", 2, "an entry for each of the layers"),
        ({**QWEN3_30B, "attn_layer_period": 8}, "--gpus 8", 2, "no model of attn_layer_period"),
        ({"ffn_config": {"moe_num_experts": 4}}, "--gpus 8", 2, "no model of ffn_config"),
        ({**QWEN3_30B, "num_experts": 4}, "--gpus 8", 2, "to 8 of 4 experts"),
        ({**QWEN3_30B, "num_dense_layers": 48}, "--gpus 8", 2, "no layer of this model"),
        ({**SMALL, "quantization_config": {"quant_method": "gguf"}}, "--gpus 8", 2, "not gguf"),
        ({**QWEN3_30B, "max_position_embeddings": 4096}, "--gpus 8", 0, "beyond the 4096"),
        ({"text_config": QWEN3_6}, "--gpus 8", 0, "--language-model-only"),
        (QWEN3_30B, "--gpus 32 --network-gbps 1", 0, "such servers"),
        ("[1", "--gpus 8", 2, "Cannot read"),
    ],
)
def test_verdicts_and_mistakes(plan, config, line, status, says):
    got, text = plan(config, line)
    assert got == status and says in text


def test_the_plot_has_a_point_for_each_ratio(plan, tmp_path):
    _, text = plan(QWEN3_30B, f"--gpus 8 --json --plot {tmp_path}/sweep.svg")
    points = ElementTree.parse(tmp_path / "sweep.svg").findall("{*}circle")
    assert len(points) == len({(x["ffn"], x["dbo"]) for x in json.loads(text)["afd"]}) > 4


def test_the_cards_are_those_of_their_data_sheets():
    sheets = json.loads(data("published/gpus.json").read_text())["gpus"]
    assert {key_of(name) for name in sheets} == set(GPUS)
    for name, sheet in sheets.items():
        card, bf16 = GPUS[key_of(name)], sheet["bf16_tflops"]
        own = card.memory / GIB, card.read_rate / 0.92e9, card.flops / 0.8e12, card.fp4_gain * bf16
        wanted = sheet["memory_gb"], sheet["memory_gb_per_s"], bf16, sheet["fp4_tflops"] or bf16
        assert own == pytest.approx(wanted, rel=0.07), name
        assert card.nvlink_rate == 1e9 * (sheet["nvlink_gb_per_s"] or 0)


def test_the_manual_names_every_flag():
    text = (Path(__file__).parents[2] / "docs/planning.md").read_text()
    (commands,) = cli.build_parser()._subparsers._group_actions
    flags = {*commands.choices["plan"]._option_string_actions} - {"-h", "--help"}
    assert [flag for flag in flags if f"`{flag}" not in text] == []


def test_no_host_memory_is_planned_for_a_model_that_a_cpu_rank_cannot_build(folder, capsys):
    result = plan_json(capsys, folder(QWEN3_30B | {"model_type": "deepseek_v4"}), "--gpus 1")
    assert not result["afd"] and any("cannot build deepseek_v4" in x for x in result["notes"])
