"""Attention servers behind a balancer or on several hosts. Here each host is a command."""

import json

import openai
import pytest

from afdserve.vllm_plugin.command_lines import AFD
from tests.e2e import parity
from tests.integration.oracle import transformers_traces
from tests.integration.servers import DBO, SMALL, Servers

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.fixture
def model(request, checkpoint):
    return checkpoint(getattr(request, "param", "mixtral"))


@pytest.fixture
def servers(model):
    """With an FFN rank. `attention` starts one host's command."""
    with Servers() as running:
        afd = json.dumps({"afd": {"role": "attention", "port": running.afd_port}})
        meeting = [
            "--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", running.port + 8,
            "--master-addr", "127.0.0.1", "--master-port", running.port + 9,
        ]  # fmt: skip
        running.attention = lambda line, port=None: running.vllm_serve(
            model, *line.split(), *meeting, *SMALL, "--additional-config", afd, port=port
        )
        running.start("ffn", [*AFD, "ffn", model, *SMALL, "--afd-port", running.afd_port])
        yield running


def assert_all_serve(servers, model, ports, ranks):
    servers.wait(lambda: all(map(servers.healthy, ports)))
    for port in ports:
        served = parity.collect(f"http://127.0.0.1:{port}", parity.token_prompts())
        result = parity.compare(transformers_traces(model, served), served, "float32")
        assert not result.problems and not result.diverged
    assert [entry["rank"] for entry in servers.status().of("attention")] == list(range(ranks))


def test_a_server_for_each_rank_behind_an_external_balancer(servers, model):
    ports = servers.port, servers.spare_port
    for rank, port in enumerate(ports):
        servers.attention(f"-dp 2 --data-parallel-external-lb --data-parallel-rank {rank}", port)
    assert_all_serve(servers, model, ports, 2)
    servers.assert_every_rank_worked(2, 1, "local")


def test_a_port_for_each_rank_under_one_supervisor(servers, model):
    servers.attention(
        "-dp 2 -dpl 2 --data-parallel-multi-port-external-lb "
        f"--data-parallel-supervisor-port {servers.port + 7}"
    )
    assert_all_serve(servers, model, [servers.port, servers.spare_port], 2)


def test_a_server_for_each_host_behind_a_hybrid_balancer(servers, model):
    ports = servers.port, servers.spare_port
    for first, port in zip((0, 2), ports, strict=True):
        own = f"--data-parallel-size-local 2 --data-parallel-start-rank {first}"
        servers.attention(f"-dp 4 --data-parallel-hybrid-lb {own} --api-server-count 1", port)
    assert_all_serve(servers, model, ports, 4)


@pytest.mark.parametrize(("sizes", "engines"), [("-dp 2", 2), ("-tp 2", 1)])
def test_one_server_on_two_hosts(servers, model, sizes, engines):
    servers.attention(f"{sizes} --nnodes 2 --node-rank 0 --api-server-count 1")
    servers.attention(f"{sizes} --nnodes 2 --node-rank 1 --headless")
    servers.wait(servers.healthy)
    servers.assert_matches_transformers(model, engines=engines)
    servers.assert_every_rank_worked(2, 1, "local")
    assert servers.get("/metrics").count("afd_attention_steps_total{") == 2


@pytest.mark.parametrize("model", ["qwen3_moe"], indirect=True)
def test_split_steps_fill_a_cache_that_another_server_takes_over(servers, model, monkeypatch):
    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    line = " ".join([*DBO, "--kv-transfer-config", json.dumps(transfer, separators=",:")])
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")
    prefill, decode = servers.port, servers.spare_port
    for port in (prefill, decode):
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(port + 5))
        servers.attention(line, port)
    servers.wait(lambda: servers.healthy(prefill) and servers.healthy(decode))

    def complete(port, count, transfer):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        body = {"ignore_eos": True, "return_token_ids": True, "kv_transfer_params": transfer}
        return client.completions.create(
            model="", prompt=prompt, max_tokens=count, temperature=0, logprobs=0, extra_body=body
        )

    prompt = parity.token_prompts()[2]
    filled = complete(prefill, 1, {"do_remote_decode": True})
    (choice,) = complete(decode, 8, filled.kv_transfer_params).choices
    served = {"tokens": prompt + choice.token_ids, "prompt_length": len(prompt)}
    (expected,) = transformers_traces(model, [served])
    assert expected["tokens"] == served["tokens"]
    best = [max(position.values()) for position in expected["logprobs"][-8:]]
    assert choice.logprobs.token_logprobs == pytest.approx(best, abs=1e-3)
    status = servers.status()
    assert any(entry["split_steps"] for entry in status.of("attention"))
    assert status.of("ffn")[0]["tokens"] < 2 * 1.5 * len(prompt), "two layers, and one prefill"
