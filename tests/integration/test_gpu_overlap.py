"""Dual-batch overlap and tensor-parallel attention on one GPU, against plain vLLM.

They run on whichever vLLM is installed. Each case can run in a process of its own: `-k nixl`.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from afdserve.backends.devices import nccl_on_one_card
from afdserve.vllm_plugin.command_lines import AFD, additional_config
from tests.integration import test_gpu_features as features
from tests.integration import variants
from tests.integration.servers import DBO, Servers
from tests.integration.test_gpu_graphs import FLAGS, workload

pytestmark = [pytest.mark.engine, pytest.mark.gpu]
DEVICE = 0
GRAPHS = ["--compilation-config", json.dumps({"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"})]


def assert_workloads_match(label, plain, split):
    for servers in (split, plain):
        servers.wait(servers.healthy)
    with ThreadPoolExecutor() as pool:
        features.assert_match(label, *pool.map(workload, (plain.url, split.url)))


@pytest.mark.parametrize(
    ("family", "flags", "transport", "one_stream"),
    [
        pytest.param(None, GRAPHS, "local", "1", id="one-stream"),
        pytest.param(None, GRAPHS, "local", "0", id="two-streams"),
        pytest.param(None, [], "local", "0", id="two-streams-compiled"),
        pytest.param("deepseek_v2_lite", GRAPHS, "local", "0", id="two-streams-mla"),
        pytest.param(None, ["--connector", "collective"], "collective", "0", id="pieces"),
    ],
)
def test_split_graphs_match(
    checkpoint, tmp_path, monkeypatch, family, flags, transport, one_stream
):
    monkeypatch.setenv("AFD_ONE_STREAM", one_stream)
    model = checkpoint(family) if family else variants.attentive(tmp_path)
    with Servers(DEVICE) as plain, Servers(DEVICE) as split:
        plain.vllm_serve(model, "--enforce-eager", *FLAGS)
        features.start_split(split, model, *flags, *DBO, *FLAGS)
        assert_workloads_match(f"overlap, {flags}", plain, split)
        split.assert_every_rank_worked(1, 1, transport, "split_steps", "split_graph_steps")
        assert not split.logged("share one stream")


def test_split_steps_fill_and_take_over_a_cache_through_nixl(tmp_path, monkeypatch):
    model, prompts = variants.attentive(tmp_path), features.LONG_PROMPTS
    transfer = json.dumps({"kv_connector": "NixlConnector", "kv_role": "kv_both"})
    flags = [*GRAPHS, *DBO, *FLAGS, "--kv-transfer-config", transfer]
    monkeypatch.setenv("UCX_TLS", "tcp,self,cuda_copy")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")
    with Servers(DEVICE) as plain, Servers(DEVICE) as prefill, Servers(DEVICE) as decode:
        plain.vllm_serve(model, "--enforce-eager", *FLAGS)
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(prefill.spare_port))
        features.start_split(prefill, model, *flags)
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(decode.spare_port))
        shared = ["--ffn-endpoints", f"127.0.0.1:{prefill.afd_port}"]
        features.start_split(decode, model, *shared, *flags, ffn=0)
        for servers in (prefill, decode, plain):
            servers.wait(servers.healthy)

        def taken_over(prompt, filled):
            transfer = filled.kv_transfer_params
            return features.continuation(decode, prompt, max_tokens=64, kv_transfer_params=transfer)

        remote = {"kv_transfer_params": {"do_remote_decode": True}}
        filled = [features.complete(prefill, prompt, 1, **remote) for prompt in prompts]
        with ThreadPoolExecutor() as pool:  # A decode step needs two requests to be split.
            traces = list(pool.map(taken_over, prompts, filled))
        expected = [features.continuation(plain, prompt, max_tokens=64) for prompt in prompts]
        features.assert_match("overlap, nixl", expected, traces)

        received = features.metric(decode, "external_prefix_cache_hits_total")
        assert received > 0.9 * sum(map(len, prompts))
        ranks = prefill.status().of("attention")
        assert len(ranks) == 2 and all(rank["split_steps"] for rank in ranks)
        assert any(rank["split_graph_steps"] for rank in ranks)


@pytest.mark.parametrize(
    ("flags", "counters"),
    [
        pytest.param(["--enforce-eager"], [], id="eager"),
        pytest.param([*GRAPHS, *DBO], ["split_graph_steps"], id="overlap"),
    ],
)
def test_tp_2_attention_matches(tmp_path, monkeypatch, flags, counters):
    """Each rank is started as a host of its own, and only NCCL carries their all-reduces."""
    model = variants.attentive(tmp_path)
    monkeypatch.setenv("VLLM_ALLREDUCE_USE_SYMM_MEM", "0")
    monkeypatch.setenv("VLLM_ALLREDUCE_USE_FLASHINFER", "0")
    with Servers(DEVICE) as plain, Servers(DEVICE) as split:
        plain.vllm_serve(model, "--enforce-eager", *FLAGS)
        where = ["--afd-port", split.afd_port, "--device", DEVICE]
        split.start("ffn", [*AFD, "ffn", model, *where])
        hosts = [
            "-tp", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", split.port + 9,
            "--disable-custom-all-reduce",
            *additional_config({}, {"role": "attention", "port": split.afd_port}),
        ]  # fmt: skip
        for rank, own in enumerate([[], ["--headless"]]):
            for name, value in nccl_on_one_card(f"attention-{rank}").items():
                monkeypatch.setenv(name, value)
            split.vllm_serve(model, *hosts, "--node-rank", rank, *own, *flags, *FLAGS)
        assert_workloads_match(f"TP 2, {flags}", plain, split)
        split.assert_every_rank_worked(2, 1, "local", *counters)
