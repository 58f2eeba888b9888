"""Servers with resident experts, against transformers on the CPU and plain vLLM on a GPU."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e import parity
from tests.integration import variants
from tests.integration.faults import Streams, samples
from tests.integration.servers import DBO, SMALL, Servers
from tests.integration.test_faults import kill_mid_request
from tests.integration.test_gpu_graphs import FLAGS, workload
from tests.integration.test_serve import GRANITE
from tests.integration.test_speculation import drafted_and_accepted, speculation
from tests.sweep.architectures import architectures
from tests.sweep.case import _write
from tests.toy import eventually

pytestmark = pytest.mark.engine
KINDS = ("resident_picks", "fetched_picks", "sent_picks")
NO_PREFIX_CACHE = "--no-enable-prefix-caching"
MOVING = {"0": KINDS[2:], "20%": KINDS, "100%": KINDS[:1]}


def assert_kinds_moved(servers, room):
    for entry in servers.status().of("attention"):
        assert tuple(kind for kind in KINDS if entry[kind]) == MOVING[room], entry


def host_copies(pid):
    with open(f"/proc/{pid}/maps") as maps:
        return {line.split()[4] for line in maps if "afd-experts" in line}


def test_tensor_parallel_ranks_with_overlap_share_one_copy_that_outlives_its_ffn_rank(checkpoint):
    model = checkpoint("qwen3_moe")
    with Servers() as servers:
        servers.afd_serve(model, "--resident-experts", "20%", "-tp", 2, *DBO, *SMALL)
        servers.assert_matches_transformers(model)
        status = servers.assert_every_rank_worked(2, 1, "local", "split_steps", *KINDS)
        (copy,) = {one for entry in status.ranks for one in host_copies(entry["pid"])}
        counted = samples(servers.get("/metrics"))
        (ffn,) = status.of("ffn")
        assert counted["afd_attention_sent_picks_total"] == sum(ffn["expert_load"].values())

        with Streams(servers, model) as streams:
            kill_mid_request(ffn["pid"])
            streams.flowing()
        assert servers.logged("Took over the experts")
        (ffn,) = eventually(lambda: [x for x in servers.status().of("ffn") if x["tokens"]])
        assert host_copies(ffn["pid"]) == {copy}


@pytest.mark.parametrize(
    ("layers", "flags", "kinds"),
    [
        ("all", [], KINDS[:1]),
        pytest.param(1, [], KINDS[::2], marks=pytest.mark.slow),
        pytest.param(
            1, ["--resident-experts", "30%", "-tp", 2, *DBO], KINDS, marks=pytest.mark.slow
        ),
        pytest.param(1, ["--attention", 2, "--ffn", 2], KINDS[::2], marks=pytest.mark.slow),
    ],
)
def test_resident_layers_are_computed_where_they_are_and_counted_once(
    checkpoint, layers, flags, kinds
):
    model = checkpoint("qwen3_moe")
    config = json.loads((model / "config.json").read_text())
    with Servers() as servers:
        servers.afd_serve(model, "--resident-layers", layers, *flags, *SMALL, NO_PREFIX_CACHE)
        engines = 2 if "--attention" in flags else 1
        served = servers.assert_matches_transformers(model, engines=engines)
        entries = servers.status().of("attention")
        assert all(entry["state"] == "ready" and entry["steps"] for entry in entries)
    counted = {kind: sum(entry[kind] for entry in entries) for kind in KINDS}
    assert tuple(kind for kind in KINDS if counted[kind]) == kinds
    tokens = sum(len(trace["tokens"]) - 1 for trace in served)
    picks = tokens * config["num_experts_per_tok"] * config["num_hidden_layers"]
    assert sum(counted.values()) == picks


@pytest.mark.parametrize(
    ("room", "flags"),
    [
        ("20%", ["--attention", 2, *DBO]),
        ("100%", ["-tp", 2, *DBO]),
        pytest.param("20%", ["-tp", 2], marks=pytest.mark.slow),
        pytest.param("0", ["--attention", 4, "-tp", 2, *DBO], marks=pytest.mark.slow),
    ],
)
def test_granite_answers_like_transformers(room, flags):
    with Servers() as servers:
        servers.afd_serve(GRANITE, "--resident-experts", room, *flags, *SMALL)
        engines = 2 if "--attention" in flags else 1
        prompts = parity.text_prompts()
        servers.assert_matches_transformers(GRANITE, prompts, new_tokens=8, engines=engines)
        assert_kinds_moved(servers, room)


@pytest.mark.slow
@pytest.mark.older_vllm("later ones do not speculate without Triton")
def test_the_draft_layer_of_mtp_has_resident_experts_too(tmp_path):
    model = variants.with_draft_layer(tmp_path)
    with Servers() as servers:
        servers.afd_serve(model, "--resident-experts", "20%", *speculation("mtp"), *SMALL)
        servers.assert_matches_transformers(model)
        assert_kinds_moved(servers, "20%")
        drafted, accepted = drafted_and_accepted(servers)
        assert accepted > drafted / 3


GRAPHS = ["--compilation-config", json.dumps({"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"})]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("room", "flags"),
    [
        pytest.param("0", GRAPHS, id="none"),
        pytest.param("20%", ["--enforce-eager"], id="eager"),
        pytest.param("20%", [*GRAPHS, *DBO], id="overlap"),
        pytest.param("20%", [], id="compiled"),
        pytest.param("100%", GRAPHS, id="whole"),
    ],
)
def test_a_gpu_answers_like_plain_vllm(tmp_path, room, flags):
    model = variants.attentive(tmp_path)
    with Servers(0) as plain, Servers(0) as split, ThreadPoolExecutor() as pool:
        plain.vllm_serve(model, "--enforce-eager", *FLAGS)
        split.afd_serve(model, "--ffn-devices", "cpu", "--resident-experts", room, *flags, *FLAGS)
        plain.wait(plain.healthy)
        result = parity.compare(*pool.map(workload, (plain.url, split.url)), "bfloat16")
        print(f"RESULT {room} {flags}: {result}")
        assert not result.problems
        assert_kinds_moved(split, room)
        (entry,) = split.status().of("attention")
        assert bool(entry["graph_steps"]) == ("--enforce-eager" not in flags)
        assert bool(entry["split_graph_steps"]) == ("--enable-dbo" in flags)


@pytest.mark.gpu
def test_experts_without_a_gate_answer_like_plain_vllm(tmp_path):
    _write(next(x for x in architectures() if x.name == "NemotronHForCausalLM"), tmp_path)
    flags = [*FLAGS, "--max-model-len", 256, "--dtype", "bfloat16"]
    prompts = [prompt[:200] for prompt in parity.token_prompts()]
    with Servers(0) as plain, Servers(0) as split:
        plain.vllm_serve(tmp_path, "--enforce-eager", *flags)
        split.afd_serve(
            tmp_path, "--ffn-devices", "cpu", "--resident-experts", "30%", *GRAPHS, *flags
        )
        plain.wait(plain.healthy)
        result = parity.compare(
            *(parity.collect(x.url, prompts) for x in (plain, split)), "bfloat16"
        )
        print(f"RESULT {result}")
        assert not result.problems
        assert_kinds_moved(split, "20%")
