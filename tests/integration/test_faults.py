"""Real servers whose ranks are killed and frozen under eight concurrent streams."""

import contextlib
import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from benchmarks.idle import cpu_share
from tests.e2e import parity
from tests.integration.faults import (
    PROMPTS,
    TOKENS,
    Streams,
    attention_only,
    samples,
    settings,
    shared_memory,
    start_ffn,
)
from tests.integration.servers import SMALL, Servers
from tests.toy import eventually

pytestmark = pytest.mark.engine
TRANSPORTS = ["local", "network"]
SECRET = "correct-horse-battery"


def ffn_pids(servers):
    def ready():
        ranks = servers.status().of("ffn")
        return all(entry["state"] == "ready" for entry in ranks) and [e["pid"] for e in ranks]

    return eventually(ready, 400)


def failovers(servers):
    return eventually(lambda: servers.status().of("attention"), 60)[0]["failovers"]


def readiness(servers):
    reply = httpx.get(f"{servers.url}/afd/ready", timeout=30, trust_env=False)
    return reply.status_code, reply.json()["cause"]


def kill_mid_request(pid):
    os.kill(pid, signal.SIGSTOP)
    time.sleep(0.5)
    os.kill(pid, signal.SIGKILL)


def test_afd_serve_replaces_dead_ranks_of_either_role(checkpoint, monkeypatch):
    model = checkpoint("qwen3_moe")
    monkeypatch.setenv("AFD_TOKEN", SECRET)
    with Servers() as servers:
        launcher = servers.afd_serve(model, *SMALL)
        with Streams(servers, model) as streams:
            kill_mid_request(*ffn_pids(servers))
            streams.flowing()
        assert failovers(servers) == 1

        experts, (attention,) = ffn_pids(servers), servers.status().of("attention")
        os.kill(attention["pid"], signal.SIGKILL)
        servers.wait(lambda: servers.logged("Restarting attention"))
        servers.wait(servers.healthy)
        assert len(streams.stream(PROMPTS[0])) == TOKENS
        assert ffn_pids(servers) == experts and servers.status().of("ffn")[0]["lanes"] == 1

        assert SECRET not in str([servers.lines, servers.status(), servers.get("/metrics")])
        for process in (family := launcher.descendants()):
            with contextlib.suppress(psutil.NoSuchProcess):
                assert SECRET not in str(process.cmdline())

        mapped = {name for process in family for name, _ in shared_memory(process)}
        assert len(family) >= 4 and any("afd-lane" in name for name in mapped)
        launcher.process.kill()
        eventually(lambda: not launcher.descendants())
        assert not [name for name in mapped if "/dev/shm" in name and os.path.exists(name)]


def test_a_shard_that_never_returns_fails_requests_by_name(checkpoint):
    model = checkpoint("qwen3_moe")
    with Servers() as servers:
        ffn = start_ffn(servers, model, 0, *SMALL)
        attention_only(servers, model, *settings(recovery_timeout_s=1), *SMALL)
        assert readiness(servers) == (200, None)
        ffn.process.kill()
        code, cause = eventually(lambda: (now := readiness(servers))[1] and now)
        assert code == 503 and cause.startswith("Shard 0 is not served.") and servers.healthy()
        metrics = samples(servers.get("/metrics"))
        assert metrics["afd_attention_unserved_shards"] == 1
        assert metrics["afd_attention_failovers_total"] == 0
        with pytest.raises(openai.APIError, match="No FFN rank serves shard 0"):
            (streams := Streams(servers, model)).stream(PROMPTS[0])
        assert streams.arrivals == [] and not servers.healthy()
        assert servers.logged("No FFN rank has served shard 0 (experts 0 to 127) for 1 s")


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fault: fault.name)
def test_sigterm_ends_a_server_whose_request_waits_for_a_lost_shard(checkpoint, fault):
    model = checkpoint("qwen3_moe")
    with ThreadPoolExecutor() as pool, Servers() as servers:
        ffn = start_ffn(servers, model, 0, *SMALL)
        attention = servers.vllm_serve(model, *settings(port=servers.afd_port), *SMALL)
        servers.wait(servers.healthy)
        streams = Streams(servers, model)
        waiting = pool.submit(streams.stream, PROMPTS[0], 1000)
        eventually(lambda: streams.arrivals)
        ffn.process.send_signal(fault)
        eventually(lambda: servers.logged("Lost FFN rank 0"))
        assert servers.supervisor.stop([attention], 10) == ([], [])
        with pytest.raises(openai.APIError, match="No FFN rank serves shard 0"):
            waiting.result(10)


@pytest.mark.slow
@pytest.mark.parametrize("connector", [*TRANSPORTS, "collective"])
def test_a_deployment_idles_past_every_timeout_then_drains_on_sigterm(checkpoint, connector):
    model = checkpoint("qwen3_moe")
    flags = ["--connector", connector, "--shutdown-timeout", 120, *settings(recovery_timeout_s=10)]
    with ThreadPoolExecutor() as pool, Servers() as servers:
        launcher = servers.afd_serve(model, *flags, *SMALL)
        streams = Streams(servers, model)
        wanted = streams.stream(PROMPTS[0])
        # Libraries that vLLM imports run short-lived helpers of their own, so allow a few windows.
        eventually(lambda: 0 <= cpu_share(launcher, seconds=20) < 0.1, 90)
        assert servers.healthy() and not servers.logged("Lost FFN rank")

        draining = pool.submit(streams.stream, PROMPTS[0], 500)
        eventually(lambda: len(streams.arrivals) > TOKENS)
        signalled = time.monotonic()
        assert servers.supervisor.stop([launcher], 130) == ([], [])
        assert len(draining.result()) == 500 and draining.result()[:TOKENS] == wanted
        assert streams.arrivals[-1] > signalled and not servers.logged("did not stop in time")


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("connector", TRANSPORTS)
def test_twenty_kills_at_random_moments_lose_no_request(checkpoint, connector):
    model, draw = checkpoint("qwen3_moe"), random.Random(0)
    with Servers() as servers:
        ffn = start_ffn(servers, model, 0, *SMALL)
        attention_only(servers, model, "--connector", connector, *SMALL)
        with Streams(servers, model) as streams:
            for number in range(20):
                time.sleep(draw.uniform(0, 0.5))
                if number % 2:  # How often chance finds a request there depends on the host.
                    kill_mid_request(ffn.process.pid)
                ffn.process.kill()
                servers.supervisor.stop([ffn], 0)
                ffn = start_ffn(servers, model, 0, *SMALL)
                streams.flowing()
        print(f"{failovers(servers)} of 20 kills left a request unanswered")
        assert failovers(servers) >= 10


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("connector", TRANSPORTS)
def test_twenty_freezes_with_a_replica_lose_no_request(checkpoint, connector):
    model, draw = checkpoint("qwen3_moe"), random.Random(0)
    with Servers() as servers:
        servers.afd_serve(model, "--ffn-replicas", 2, "--connector", connector, *settings(), *SMALL)
        first, _ = ffn_pids(servers)

        def requests():
            return servers.status().of("ffn")[0]["requests"]

        with Streams(servers, model) as streams:
            for _ in range(20):
                before = requests()
                eventually(lambda before=before: requests() > before + 4, 120)
                time.sleep(draw.uniform(0, 0.5))
                psutil.Process(first).suspend()
                streams.flowing()
                psutil.Process(first).resume()
        assert failovers(servers) == 20


@pytest.mark.gpu
@pytest.mark.parametrize("connector", TRANSPORTS)
def test_ranks_die_under_cuda_graphs(checkpoint, connector):
    model, graphs = checkpoint("qwen3_moe"), {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    flags = ["--connector", connector, "--compilation-config", json.dumps(graphs)]
    flags += ["--max-model-len", 1024, "--max-num-seqs", 16, "--kv-cache-memory-bytes", "256M"]
    flags += ["--gpu-memory-utilization", 0.02]
    with Servers(0) as servers, Servers(0) as other, ThreadPoolExecutor() as pool:
        other.afd_port, ffn = servers.afd_port, start_ffn(servers, model, 0)
        second = pool.submit(attention_only, other, model, *flags)
        attention_only(servers, model, *flags)
        second.result()

        def collect():
            return parity.collect(servers.url, PROMPTS, new_tokens=TOKENS)

        def graph_steps():
            return max(entry["graph_steps"] for entry in servers.status().of("attention"))

        undisturbed, replayed = collect(), graph_steps()
        long = pool.submit(parity.collect, servers.url, PROMPTS, new_tokens=900)
        eventually(lambda: graph_steps() > replayed)
        kill_mid_request(ffn.process.pid)
        servers.supervisor.stop([ffn], 0)
        ffn = start_ffn(servers, model, 0)
        assert [len(t["tokens"]) - t["prompt_length"] for t in long.result()] == [900] * 8
        eventually(lambda: len(servers.status().of("attention")) == 2)
        assert sum(entry["failovers"] for entry in servers.status().of("attention")) == 1
        assert sum("Graph capturing finished" in line for line in servers.lines) == 1

        idle = min(servers.status().of("attention"), key=lambda entry: entry["steps"])
        doomed = pool.submit(parity.collect, other.url, PROMPTS, new_tokens=900)
        eventually(lambda: all(e["graph_steps"] for e in servers.status().of("attention")))
        os.kill(idle["pid"], signal.SIGKILL)
        assert doomed.exception() is not None
        assert not parity.compare(undisturbed, collect(), "bfloat16").problems and ffn.alive
