"""Predictions beside measurements: our own, and others' where they are at hand."""

import json
from pathlib import Path

import pytest

from afdserve import cli
from afdserve.plan.costs import Costs, Work
from afdserve.plan.fit import measurements
from afdserve.plan.gpus import GPUS
from afdserve.plan.offload import Host, Offloaded, Resident
from afdserve.plan.plain import BY_PICK, all_to_all_s
from afdserve.plan.profile import read_profile
from afdserve.plan.published import FITTED, check
from afdserve.plan.shape import shape_of
from afdserve.plan.split import Pool
from afdserve.plan.tuning import DEFAULT_TUNING
from tests.plan.configs import DEEPSEEK_V3, QWEN3_30B, data, plan_json

PROFILES = Path(__file__).parents[2] / "benchmarks/profiles"
FITTED_ON = ("context 64", "context 4096", "tokens 64")


def h100(config, card="h100"):
    return Costs(shape_of(config), GPUS[card], 256, 8, 400)


@pytest.mark.parametrize(
    ("name", "rows"),
    [("attention", 23), ("ffn", 8), ("experts-deepseek-v2-lite", 14), ("experts-deepseek-v3", 14)],
)
def test_steps_are_predicted_at_sizes_that_were_not_fitted(name, rows):
    found = measurements(read_profile(PROFILES / f"{name}.json"), name, GPUS["h100"])
    tuning = DEFAULT_TUNING._replace(front_s=0)  # That profile's halves shared a stream.
    own = [x for x in found if not x.name.endswith(FITTED_ON) and not x.name.startswith("vllm")]
    errors = {x.name: x.error(tuning) for x in own}
    assert len(errors) == rows and {k: x for k, x in errors.items() if abs(x) > 0.15} == {}


@pytest.mark.parametrize(
    ("batch", "context", "ms"), [(4, 8192, 6.30), (48, 2048, 9.13), (96, 512, 7.73)]
)
def test_halves_on_two_streams(batch, context, ms):
    assert 1e3 * h100(QWEN3_30B).halves_s(Work(batch, context), 1) == pytest.approx(ms, rel=0.05)


@pytest.mark.parametrize(("work", "tp"), [(Work(64, 64), 2), (Work(0, 0, 512, 256), 1)])
def test_halves_on_one_stream_take_twice_as_long_as_one(work, tp):
    costs = h100(QWEN3_30B)
    assert costs.halves_s(work, tp) == 2 * costs.attention_rank_s(work.part(2), tp)


def test_a_small_shard_waits_for_its_loop_only_if_its_senders_are_on_other_hosts():
    far, near = (Pool(h100(QWEN3_30B), 8, 24, x).layer(24 * 32, 24, 40e9) for x in (True, False))
    assert far.gpu < 100e-6 and far.busy == pytest.approx(160e-6, rel=0.05)
    assert near.host < near.busy == near.gpu < 100e-6


RECORDED = {"num_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
OTHERS = ["lm_head", "*self_attn*", "*mlp.gate"]
FP8_EXPERTS = {"quantization_config": {"quant_method": "fp8", "ignored_layers": OTHERS}}
NVFP4_EXPERTS = {
    "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": OTHERS}
}


@pytest.mark.parametrize(
    ("experts", "rates", "hit_rates", "measured_ms"),
    [
        ({}, (53.9e9, 112.5e9), [0.79, 0.55, 0.53], [4.72, 34.0, 91.0, 139, 213]),
        (RECORDED, (53.0e9, 103.1e9), [0.41, 0.39, 0.38], [10.9, 53.9, 115, 160, 245]),
        (FP8_EXPERTS, (51.8e9, 80.3e9), [0.79, 0.55, 0.53], [3.41, 20.1, None, 83.3, 137]),
        (NVFP4_EXPERTS, (48.6e9, 51.7e9), [0.79, 0.55, 0.53], [2.91, 14.6, None, 59.7, 104]),
    ],
)
def test_steps_with_resident_experts(experts, rates, hit_rates, measured_ms):
    costs = h100(QWEN3_30B | experts | {"num_hidden_layers": 16})
    works = Work(1, 256), Work(8, 64), Work(32, 32), Work(0, 0, 512, 256), Work(0, 0, 4096, 2048)
    for work, hit_rate, ms in zip(works, [*hit_rates, 0.2, 0.2], measured_ms, strict=True):
        server = Resident(costs, 1, 1, host=Host(*rates, hit_rate), requests=32, share=0.2)
        assert ms is None or 1e3 * server.step(work, work.tokens).seconds == pytest.approx(
            ms, rel=0.2
        )


@pytest.mark.parametrize(
    ("kind", "share", "measured_ms"),
    [(Resident, 604 / 6144, [20.1, 152, 475, 698]), (Offloaded, 10 / 48, [61.0, 324, 1065])],
)
def test_all_layers_in_16_gib_and_with_vllms_offload(kind, share, measured_ms):
    works = Work(1, 256), Work(8, 64), Work(0, 0, 512, 256), Work(0, 0, 4096, 2048)
    for at, ms in enumerate(measured_ms):
        work, hit_rate = works[at], (0.58, 0.34, 0.1, 0.1)[at]
        host = Host(52.5e9, 80.6e9, hit_rate)
        server = kind(h100(QWEN3_30B), 1, 1, host=host, requests=8, share=share)
        assert 1e3 * server.step(work, work.tokens).seconds == pytest.approx(ms, rel=0.2)


def test_a_profile_of_a_slower_engine_lowers_the_projection(folder, tmp_path, capsys):
    def best(slower, encoding="utf-8"):
        profile = json.loads((PROFILES / "attention.json").read_text())
        profile["rows"] = profile["rows"][5:8]
        for row in profile["rows"]:
            row |= {key: value * slower for key, value in row.items() if key.endswith("_ms")}
        text = json.dumps(profile, indent=1)
        (tmp_path / "profile.json").write_text(text, encoding=encoding, newline="\r\n")
        result = plan_json(capsys, folder(QWEN3_30B), f"--gpus 1 --profile {tmp_path}/profile.json")
        assert result["fit"]["largest_error"] < min(0.15, result["fit"]["largest_error_before"])
        return result["plain"][0]["tokens_per_gpu_s"]

    assert best(1.5, "utf-16") == pytest.approx(best(1, "utf-8-sig") / 1.5, rel=0.1)


def test_a_card_of_the_users_own_has_its_profiles_memory(folder, tmp_path, capsys):
    profile = json.loads((PROFILES / "ffn.json").read_text())
    profile["hardware"] |= {"name": "Own card", "memory": 16 << 30}
    (tmp_path / "own.json").write_text(json.dumps(profile))
    result = plan_json(capsys, folder(QWEN3_30B), f"--gpus 1 --profile {tmp_path}/own.json")
    assert 10 < result["afd"][0]["attention_gib"] < 12 and "Own card is taken" in result["notes"][0]


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"version": 2}, "Upgrade afdserve"),
        ({"version": "1"}, "has a quoted number"),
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


def test_check_predicts_a_point_or_says_why_not(folder, tmp_path, capsys):
    point = {
        "id": "ours", "config": folder(QWEN3_30B).name, "weights_dtype": "bf16", "gpu": "H100 SXM",
        "gpus": 1, "layout": {}, "phase": "decode", "context_tokens": 2048,
        "requests_per_gpu": 48, "step_ms": 25.6,
    }  # fmt: skip
    changes = [
        {}, {"step_ms": None, "tokens_per_s_per_gpu": 1875}, {"gpu": "Other"},
        {"requests_per_gpu": None}, {"config": "absent"}, {"layout": 3},
    ]  # fmt: skip
    points = {"version": 1, "points": [point | change for change in changes]}
    (tmp_path / "points.json").write_text(json.dumps(points), encoding="utf-8-sig")
    line = ["plan", "--check", f"{tmp_path}/points.json", "--models", str(tmp_path.parent)]
    assert cli.main([*line, "--json"]) == 0
    stated, derived, *skipped = json.loads(capsys.readouterr().out)["points"]
    assert stated == derived and stated["measured"] == 25.6 and abs(stated["error"]) < 0.05
    reasons = "no data sheet", "requests_per_gpu", "does not exist", "damaged"
    assert all(says in x["skipped"] for says, x in zip(reasons, skipped, strict=True))
    assert cli.main(line) == 0 and "Held out: 2 points" in capsys.readouterr().out
    (tmp_path / "points.json").write_text("[]")
    assert cli.main(line) == 2 and "not a file of points" in capsys.readouterr().err


def test_published_steps_and_gains_are_predicted_by_the_constants_that_half_of_them_give():
    result = check(data("published/points.json"), data("models"))
    compared = [x for x in result["points"] if "error" in x]
    assert [x["fitted"] for x in compared] == [at % 2 == 0 for at in range(len(compared))]
    for part in (result["fitted"], result["held_out"]):
        assert part["median_error"] <= 0.15 and part["within_30"] >= 0.8 * part["points"] > 8
    gains = [x["predicted_gain"] - x["measured_gain"] for x in compared if "measured_gain" in x]
    assert len(gains) == 3 and max(map(abs, gains)) <= 0.15
    built_in = {name: getattr(DEFAULT_TUNING, name) for name in FITTED}
    assert result["refitted"] == pytest.approx(built_in, rel=0.03)


def test_published_all_to_all_times_are_predicted():
    rows = json.loads(data("published/points.json").read_text())["all_to_all"]
    timed = [row for row in rows if "low latency" in row["library"]]
    predicted = [
        1e6 * all_to_all_s(h100(DEEPSEEK_V3, "h800"), 128, x["ep"], BY_PICK) for x in timed
    ]
    measured = [row["dispatch_us"] + row["combine_us"] for row in timed]
    assert len(timed) > 4 and predicted == pytest.approx(measured, rel=0.15)
