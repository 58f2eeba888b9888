"""Settings, topologies, devices and launch lines."""

import json

import pytest

from afdserve.backends.devices import FORCE_CPU, KEEP_DTYPE, Accelerators
from afdserve.config import parse_config
from afdserve.errors import ConfigError
from afdserve.launch.deployment import LaunchOptions, plan_deployment
from tests.e2e import runner
from tests.e2e.launches import afd_launches, baseline_launch
from tests.e2e.plan import Overrides, make_plan
from tests.e2e.process_utils import Ports
from tests.e2e.ranks import unproven
from tests.e2e.settings import SetupError, read_settings
from tests.e2e.suites import SUITES

PORTS = Ports(9000, 9001, 9002)
EVERY = [(suite.name, one.name) for suite in SUITES.values() for one in suite.scenarios]


@pytest.fixture(autouse=True)
def plugins(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other")


def plan(scenario="afd-eager", suite="deepseek_v2_lite", overrides=None, **variables):
    environment = {
        f"AFD_E2E_{name}": text for name, text in {"BACKEND": "gpu", **variables}.items()
    }
    settings, problems = read_settings(environment)
    assert problems == []
    suite = SUITES[suite]
    return make_plan(suite, suite.scenario(scenario), settings, Overrides(**overrides or {}))


def launches(*arguments, **options):
    return {one.name: one for one in afd_launches(plan(*arguments, **options), "model", PORTS)}


def value(launch, flag):
    return launch.command[launch.command.index(flag) + 1] if flag in launch.command else None


def afd(launch):
    return json.loads(value(launch, "--additional-config"))["afd"]


@pytest.mark.parametrize(
    ("scenario", "variables", "attention", "ffn"),
    [
        ("afd-eager", {}, (0, 1), (2, 3)),
        ("afd-eager", {"DEVICES": " 4, 5,6 ,7"}, (4, 5), (6, 7)),
        ("afd-eager-2a1f", {"DEVICES": "3,2,1,0"}, (3, 2), (1,)),
        ("afd-eager", {"DEVICES": "0,0,0,0"}, (0, 0), (0, 0)),
        ("afd-eager", {"DEVICES": "1,1", "FFN_DEVICES": "cpu"}, (1, 1), ("cpu", "cpu")),
        ("afd-eager", {"FFN_DEVICES": "0,2"}, (1, 3), (0, 2)),
        ("afd-eager-2a1f", {"BACKEND": "cpu", "DEVICES": "0"}, ("cpu", "cpu"), ("cpu",)),
        ("async-cam-eager", {"DEVICES": "0-7"}, (0, 1), (2, 3)),
        ("async-cam-eager", {"ATTENTION_DEVICES": "0-2", "FFN_DEVICES": "7"}, (0, 1, 2), (7,)),
        ("afd-resident", {}, (0, 1), ("cpu",)),
        ("afd-resident", {"DEVICES": "3,2"}, (3, 2), ("cpu",)),
        ("afd-resident", {"DEVICES": "0,0,0,0"}, (0, 0), ("cpu",)),
        ("afd-resident", {"FFN_DEVICES": "0,2"}, (1, 3), ("cpu",)),
        ("afd-resident", {"BACKEND": "cpu"}, ("cpu", "cpu"), ("cpu",)),
    ],
)
def test_attention_takes_the_first_devices_and_ffn_the_next(scenario, variables, attention, ffn):
    for launch in launches(scenario, **variables).values():
        config = parse_config(afd(launch))
        assert (config.attention_devices, config.ffn_devices) == (attention, ffn)
        assert (config.num_attention_ranks, config.num_ffn_ranks) == (len(attention), len(ffn))


@pytest.mark.parametrize(
    ("scenario", "overrides", "variables", "problem"),
    [
        ("afd-eager", {}, {"DEVICES": "0,1,2"}, "lists 3 devices, and 2A2F needs 4"),
        ("afd-eager", {}, {"FFN_DEVICES": "2"}, "AFD_E2E_FFN_DEVICES lists 1"),
        ("afd-eager", {}, {"ATTENTION_DEVICES": "cpu"}, "only FFN ranks can be on the CPU"),
        ("afd-eager", {}, {"BASELINE_DEVICES": "0,0"}, "cannot share a card"),
        ("afd-eager", {"topology": "0A1F"}, {}, "not a topology"),
        ("afd-eager", {"topology": "1A129F"}, {}, "not a topology"),
        ("afd-eager", {"tensor_parallel_size": 3}, {}, "groups of 3"),
        ("afd-eager", {"tensor_parallel_size": 0}, {}, "groups of 0"),
        ("afd-eager", {"connector": "netwrok"}, {}, "Did you mean 'network'"),
        ("afd-eager", {"vllm_flags": ("--dtype=float16",)}, {}, "its own options"),
        ("afd-eager", {"plant": "never-split"}, {}, "in a DBO scenario"),
        ("afd-eager", {"plant": "wrong-expert"}, {}, "mini or wide"),
        ("afd-resident", {}, {"DEVICES": "0"}, "lists 1 devices, and 2A1F needs 2"),
        ("afd-resident", {"connector": "netwrok"}, {}, "Did you mean 'network'"),
        ("baseline-graph", {"plant": "kill-ffn"}, {}, "runs no AFD"),
        ("afd-egaer", {}, {}, "Choose from baseline-graph"),
    ],
)
def test_what_cannot_run_is_refused(scenario, overrides, variables, problem):
    with pytest.raises(ConfigError, match=problem):
        plan(scenario, overrides=overrides, **variables)


@pytest.mark.parametrize(
    ("overrides", "backend", "problem"),
    [
        ({}, "npu", "cannot run on Ascend"),
        ({"connector": "collective"}, "npu", "cannot run on Ascend"),
        ({"topology": "2A2F"}, "gpu", "needs one FFN rank"),
        ({"connector": "collective"}, "cpu", "collective connector"),
        ({"connector": "CAMAsyncAFDConnector"}, "gpu", "collective connector"),
        ({"dtype": "float32"}, "gpu", "bfloat16 or float16"),
    ],
)
def test_what_rules_out_resident_experts_is_refused_in_one_line(overrides, backend, problem):
    with pytest.raises(SetupError, match=problem) as refusal:
        plan("afd-resident", overrides=overrides, BACKEND=backend)
    assert len(str(refusal.value).splitlines()) == 1


@pytest.mark.parametrize(("backend", "graph"), [("gpu", True), ("cpu", False)])
def test_resident_experts_run_in_graphs_only_on_a_gpu(backend, graph):
    command = launches("afd-resident", BACKEND=backend)["attention"].command
    assert ("FULL_DECODE_ONLY" in str(command), "--enforce-eager" in command) == (graph, not graph)


def test_the_ffn_rank_of_resident_experts_is_a_cpu_rank_beside_accelerators():
    """The FFN command gives its rank that environment, provided that it sees the cards itself."""
    found = launches("afd-resident")
    assert found["ffn"].env == launches("afd-graph-2a1f", FFN_DEVICES="cpu")["ffn"].env
    assert not {FORCE_CPU, "CUDA_VISIBLE_DEVICES"} & {*found["ffn"].env, *found["attention"].env}
    options = LaunchOptions("model", afd(found["ffn"]), attention=0)
    (rank,) = plan_deployment(options, Accelerators("gpu", 2)).ffn.values()
    assert (value(rank, "--device"), rank.env[FORCE_CPU]) == ("cpu", KEEP_DTYPE)


@pytest.mark.parametrize("backend", ["cpu", "gpu", "npu"])
def test_the_runner_leaves_resident_experts_out_of_the_gate_on_ascend(backend, monkeypatch, capsys):
    monkeypatch.setenv("AFD_E2E_BACKEND", backend)
    assert runner.main(["qwen3_moe", "--dry-run"]) == 0
    assert ("[afd-resident]" in capsys.readouterr().out) == (backend != "npu")


def test_every_wrong_variable_is_named():
    wrong = {
        "AFD_E2E_BACKEND": "tpu", "AFD_E2E_SIZE": "huge", "AFD_E2E_DEVICES": "0,x",
        "AFD_E2E_TIMEOUT_S": "inf", "AFD_GSM8K_LIMIT": "-1", "AFD_GSM8K_THRESHOLD": "nan",
    }  # fmt: skip
    assert [problem.split()[0] for problem in read_settings(wrong)[1]] == list(wrong)


def test_a_backend_reads_only_its_own_model_variable():
    models = {"AFD_GPU_E2E_MODEL": "for-gpu", "AFD_NPU_E2E_MODEL": "for-npu"}
    read = [read_settings({"AFD_E2E_BACKEND": name, **models})[0] for name in ("npu", "cpu")]
    assert [settings.model for settings in read] == ["for-npu", None]


@pytest.mark.parametrize(("suite", "name"), [case for case in EVERY if "baseline" not in case[1]])
def test_a_scenario_launches_what_its_name_says(suite, name):
    found, resident = launches(name, suite), "resident" in name
    assert list(found) == (["attention", "ffn"] if "async" in name else ["ffn", "attention"])
    assert value(found["attention"], "--data-parallel-size") == "2"
    for role, launch in found.items():
        assert (afd(launch)["role"], launch.env["VLLM_PLUGINS"]) == (role, "afd,other")
        assert ("--enforce-eager" in launch.command) == ("eager" in name)
        assert ("FULL_DECODE_ONLY" in str(launch.command)) == ("graph" in name or resident)
        assert afd(launch)["resident_experts"] == ("20%" if resident else "0")
        assert ("--enable-dbo" in launch.command) == ("dbo" in name)
        assert ("--language-model-only" in launch.command) == (suite == "qwen3_6")
        assert "HF_ENDPOINT" not in launch.env
        if "async" in name:
            wanted = {"connector": "CAMAsyncAFDConnector", "async": True}
            assert (wanted | {"compute_gate_on_attention": True}).items() <= afd(launch).items()


def test_only_nccl_on_a_shared_card_pretends_to_be_two_hosts():
    shared = launches("async-cam-eager", DEVICES="0,0,0,0")
    assert len({launch.env["NCCL_HOSTID"] for launch in shared.values()}) == 2
    assert value(shared["attention"], "--gpu-memory-utilization") == "0.02"
    apart = launches("async-cam-eager")["attention"]
    assert value(apart, "--gpu-memory-utilization") is None
    assert "NCCL_HOSTID" not in apart.env | launches(DEVICES="0,0,0,0")["ffn"].env


def test_overrides_reach_the_launch_line_and_the_report():
    overrides = {
        "connector": "network", "topology": "4A3F", "async_mode": True, "tensor_parallel_size": 2,
        "dtype": "float16", "vllm_flags": ("--seed", "5"),
    }  # fmt: skip
    attention = launches(overrides=overrides)["attention"]
    flags = "--data-parallel-size", "--tensor-parallel-size", "--dtype", "--seed"
    assert [value(attention, flag) for flag in flags] == ["2", "2", "float16", "5"]
    config = parse_config(afd(attention))
    assert (config.connector, config.async_mode, config.num_ffn_ranks) == ("network", True, 3)
    assert plan(overrides=overrides).departures() == overrides


def test_the_baseline_has_no_afd_and_counts_among_the_visible_devices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    launch = baseline_launch(plan(BASELINE_DEVICES="1,3"), "model", PORTS)
    assert launch.env["CUDA_VISIBLE_DEVICES"] == "5,7"
    assert value(launch, "--tensor-parallel-size") == "2"
    assert value(launch, "--additional-config") is None


def test_a_dry_run_prints_launch_lines_and_makes_nothing(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("AFD_E2E_BACKEND", "npu")
    results = tmp_path / "results"
    assert runner.main(["qwen3_6", "afd-graph", "--dry-run", "--results", str(results)]) == 0
    assert capsys.readouterr().out.count("serve Qwen/Qwen3.6-35B-A3B") == 3
    assert not results.exists()


@pytest.mark.parametrize(
    ("index", "change", "problem"),
    [
        (0, {"split_graph_steps": 0}, "Attention rank 0 has split_graph_steps = 0"),
        (0, {"resident_picks": 1}, "Attention rank 0 has resident_picks = 1"),
        (1, {"fetched_picks": 1}, "Attention rank 1 has fetched_picks = 1"),
        (1, {"failovers": 1}, "Attention rank 1 has failovers = 1"),
        (1, {"transports": ["local", "network"]}, "used the transports"),
        (1, {"rank": 0}, "Attention rank 1 is not ready"),
        (2, {"tokens": 0}, "FFN rank 0 has tokens = 0"),
        (2, {"mode": "async"}, "ran in async mode"),
        (2, {"state": "down"}, "FFN rank 0 is not ready"),
    ],
)
def test_counters_must_prove_the_scenario(index, change, problem):
    scenario = plan("afd-graph-dbo-2a1f", overrides={"connector": "network"}).scenario
    steps = dict.fromkeys(("steps", "graph_steps", "split_steps", "split_graph_steps"), 5)
    attention = {"role": "attention", "transports": ["network"], "failovers": 0, **steps}
    attention |= {"resident_picks": 0, "fetched_picks": 0, "sent_picks": 5}
    ffn = {"role": "ffn", "rank": 0, "mode": "sync", "requests": 5, "batches": 5, "tokens": 5}
    entries = [{**attention, "rank": 0}, {**attention, "rank": 1}, ffn]
    entries = [{**entry, "state": "ready"} for entry in entries]
    assert unproven(entries, scenario) == []
    entries[index] |= change
    (found,) = unproven(entries, scenario)
    assert problem in found
