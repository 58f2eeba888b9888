"""Every way to fail. The `gate` fixture also checks that no run leaves a process behind."""

import signal

import pytest

from tests.gate.conftest import FAKE_GATE

NODE = "tests/e2e/models/qwen3_moe/test_qwen3_moe.py::test_qwen3_moe[afd-eager]"
PYTEST = (NODE, "-p", FAKE_GATE, "-p", "no:cacheprovider", "-p", "no:hypothesispytest")


@pytest.mark.parametrize(
    ("plant", "problem"),
    [
        ("wrong-expert", "a log-probability differs by 1"),
        ("never-split", "Attention rank 1 has split_graph_steps = 0"),
        ("kill-ffn", "FFN rank 0 (pid"),
    ],
)
def test_a_planted_fault_fails_the_gate(gate, plant, problem):
    assert problem in gate.failure("qwen3_moe", "afd-graph-dbo", "--plant", plant)
    assert gate.report()["overrides"] == {"plant": plant}


@pytest.mark.parametrize(
    ("faults", "problems"),
    [
        ("ffn:dies-starting", ["ffn exited with 1", "no such kernel"]),
        ("attention:dies-serving", ["attention", "log"]),
        ("attention:errors", ["A request to attention failed", "500"]),
        ("attention:short", ["request 0 is incomplete"]),
        ("attention:nan", ["differs by inf"]),
        ("idle-rank no-replay", ["rank 1 has steps = 0", "rank 0 has graph_steps = 0"]),
        (
            "attention:leaks ffn:kills-a-rank",
            ["of attention was left behind", "ffn needed SIGKILL"],
        ),
    ],
)
def test_a_faulty_deployment_fails(gate, faults, problems):
    found = gate.failure("qwen3_moe", "afd-graph", faults=faults)
    assert [problem for problem in problems if problem not in found] == [], found


@pytest.mark.parametrize(
    ("scenario", "counter"),
    [
        ("afd-resident", "resident_picks"),
        ("afd-resident", "fetched_picks"),
        ("afd-resident", "sent_picks"),
        ("afd-eager", "sent_picks"),
    ],
)
def test_a_pick_counter_that_does_not_move_on_one_rank_fails(gate, scenario, counter):
    found = gate.failure("qwen3_moe", scenario, faults=f"no-{counter}")
    assert found == f"Attention rank 1 has {counter} = 0, which must be above 0."


def test_picks_kept_in_another_scenario_fail_it(gate):
    assert gate.failure("qwen3_moe", "afd-graph", faults="keeps-experts").splitlines() == [
        f"Attention rank {rank} has {counter}, which must be 0."
        for rank in (0, 1)
        for counter in ("resident_picks = 2", "fetched_picks = 3")
    ]


def test_an_impossible_resident_scenario_fails_before_anything_starts(gate):
    (line,) = gate.failure("qwen3_moe", "afd-resident", "--topology", "2A2F").splitlines()
    assert "afd-resident needs one FFN rank" in line
    assert gate.events("start") == []


@pytest.mark.parametrize(
    ("fault", "env", "problem"),
    [
        ("never-ready", {"AFD_E2E_TIMEOUT_S": "1"}, "Timed out after 1 s"),
        ("hangs", {"AFD_E2E_TIMEOUT_S": "1"}, "imed out"),
        ("ignores-sigterm", {"FAKE_GRACE_S": "0.3"}, "baseline ignored SIGTERM"),
    ],
)
def test_a_server_that_stalls_fails(gate, fault, env, problem):
    assert problem in gate.failure("qwen3_moe", "baseline-graph", faults=fault, **env)


@pytest.mark.parametrize(
    ("fault", "problem", "pattern"),
    [
        ("nan", "baseline is incomplete or NaN", "baseline-*.json"),
        ("short", "a request was cut short", "baseline-*.json"),
        ("checkpoint:dies", "disk full", "checkpoint-*[0-9a-f]"),
    ],
)
def test_what_failed_is_not_kept_for_other_scenarios(gate, fault, problem, pattern):
    assert problem in gate.failure("qwen3_moe", "baseline-graph", faults=fault)
    assert list((gate.results / "cache").glob(pattern)) == []


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("one-short", "scored 6 samples instead of 7"),
        ("nan", "strict_match is nan"),
        ("leaks", "of gsm8k was left behind"),
        ("dies", "no such task"),
        ("silent", "left no scores"),
    ],
)
def test_a_faulty_evaluator_fails(full_gate, fault, problem):
    assert problem in full_gate.failure("granite_moe", "baseline-graph", faults=f"gsm8k:{fault}")


def test_an_unreachable_hub_is_found_with_all_else_before_anything_starts(full_gate, closed_url):
    found = full_gate.failure(
        "granite_moe", "afd-eager", "--topology", "2A0F",
        HF_ENDPOINT=closed_url, HF_HUB_OFFLINE="0", AFD_GSM8K_DIR="", AFD_GSM8K_LIMIT="0",
    )  # fmt: skip
    for problem in (closed_url, "HF_ENDPOINT", "AFD_GSM8K_DIR", "AFD_GSM8K_LIMIT", "topology"):
        assert problem in found
    assert full_gate.events("start") == []


def test_a_signal_stops_the_evaluator_then_attention_then_ffn(full_gate):
    gate = full_gate
    run = gate.start("granite_moe", "afd-eager", "afd-graph", faults="gsm8k:hangs")
    gate.wait_for("start", "gsm8k")
    run.send_signal(signal.SIGINT)
    assert gate.finish(run) == 128 + signal.SIGINT
    assert gate.events("stopped") == ["attention", "ffn"]
    assert gate.report()["outcome"] == "interrupted"


def test_signals_during_the_last_clean_up_neither_cut_it_short_nor_pass(gate):
    run = gate.start("qwen3_moe", "baseline-graph", faults="stops-slowly")
    gate.wait_for("stop", "baseline")
    run.send_signal(signal.SIGTERM)
    run.send_signal(signal.SIGTERM)
    assert gate.finish(run) == 128 + signal.SIGTERM
    assert gate.events("stopped") == ["baseline"]


def test_a_signal_ends_pytest_with_its_number(gate):
    run = gate.start(*PYTEST, module="pytest", faults="hangs")
    gate.wait_for("request", "attention")
    run.send_signal(signal.SIGTERM)
    assert gate.finish(run) == 128 + signal.SIGTERM, gate.output


def test_missing_set_up_fails_a_node_and_does_not_skip_it(gate):
    env = {"AFD_E2E_BACKEND": "gpu", "CUDA_VISIBLE_DEVICES": "-1"}
    assert gate.run(*PYTEST, module="pytest", **env) == 1
    assert "1 failed" in gate.output and "No GPU is visible" in gate.output
