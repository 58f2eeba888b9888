"""Attention servers behind a balancer or on several hosts. Here each host is a command."""

import json

import pytest

from afdserve.vllm_plugin.command_lines import AFD
from tests.e2e import parity
from tests.integration.oracle import transformers_traces
from tests.integration.servers import SMALL, Servers

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.fixture
def model(checkpoint):
    return checkpoint("mixtral")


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
