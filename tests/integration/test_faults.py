"""Real servers whose ranks are killed and frozen under eight concurrent streams."""

import itertools
import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from afdserve.launch.commands import AFD
from tests.e2e import parity
from tests.integration.servers import SMALL, Servers
from tests.toy import eventually

PROMPTS = [prompt[:20] for prompt in parity.token_prompts()[:8]]
TOKENS = 48
TRANSPORTS = ["local", "network"]


def settings(**afd):
    afd = {"connector_extra_config": {"peer_timeout_s": 2}, **afd}
    return ["--additional-config", json.dumps({"afd": afd})]


class Streams:
    """Repeats eight streams until it is left, then checks every one against an undisturbed run."""

    def __init__(self, servers, model):
        self._client = openai.OpenAI(base_url=f"{servers.url}/v1", api_key="none", max_retries=0)
        self._model, self._done, self._pool = str(model), threading.Event(), ThreadPoolExecutor(8)
        self.arrivals = []

    def stream(self, prompt):
        tokens = []
        for chunk in self._client.completions.create(
            model=self._model, prompt=prompt, max_tokens=TOKENS, temperature=0, stream=True,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        ):  # fmt: skip
            tokens += chunk.choices[0].token_ids
            self.arrivals.append(time.monotonic())
        return tokens

    def _repeat(self, prompt, wanted):
        for count in itertools.count(1):
            assert self.stream(prompt) == wanted
            if self._done.is_set():
                return count

    def __enter__(self):
        undisturbed = list(self._pool.map(self.stream, PROMPTS))
        assert all(len(tokens) == TOKENS for tokens in undisturbed)
        self._runs = list(map(self._pool.submit, [self._repeat] * 8, PROMPTS, undisturbed))
        self.flowing()
        return self

    def flowing(self):
        """Wait until more tokens have arrived than could have been on their way."""
        mark = len(self.arrivals) + 40
        eventually(lambda: len(self.arrivals) > mark or any(run.done() for run in self._runs), 400)

    def __exit__(self, kind, *exception):
        self._done.set()
        if kind is None:
            print(f"{sum(run.result(400) for run in self._runs)} streams were whole and equal")


def ffn_pids(servers):
    def ready():
        ranks = servers.status().of("ffn")
        return all(entry["state"] == "ready" for entry in ranks) and [e["pid"] for e in ranks]

    return eventually(ready, 400)


def failovers(servers):
    return eventually(lambda: servers.status().of("attention"), 60)[0]["failovers"]


def kill_mid_request(pid):
    os.kill(pid, signal.SIGSTOP)
    time.sleep(0.5)
    os.kill(pid, signal.SIGKILL)


def test_afd_serve_replaces_dead_ranks_of_either_role(checkpoint):
    model = checkpoint("qwen3_moe")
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

        family = launcher.descendants()
        launcher.process.kill()
        eventually(lambda: not launcher.descendants())
        assert len(family) >= 4


def start_ffn(servers, model, rank, *flags):
    where = ["--rank", rank, "--afd-port", servers.afd_port, "--device", servers.device]
    return servers.start(f"ffn {rank}", [*AFD, "ffn", model, *where, *flags])


def attention_only(servers, model, *flags):
    ports = ["--afd-port", servers.afd_port, "--port", servers.port]
    child = servers.start("attention", [*AFD, "serve", model, "--ffn", 0, *ports, *flags])
    servers.wait(servers.healthy)
    return child


def test_a_shard_that_never_returns_fails_requests_by_name(checkpoint):
    model = checkpoint("qwen3_moe")
    with Servers() as servers:
        ffn = start_ffn(servers, model, 0, *SMALL)
        attention_only(servers, model, *settings(recovery_timeout_s=1), *SMALL)
        ffn.process.kill()
        with pytest.raises(openai.APIError, match="No FFN rank serves shard 0"):
            (streams := Streams(servers, model)).stream(PROMPTS[0])
        assert streams.arrivals == [] and not servers.healthy()
        assert servers.logged("No FFN rank has served shard 0 (experts 0 to 127) for 1 s")


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("connector", TRANSPORTS)
def test_twenty_kills_at_random_moments_lose_no_request(checkpoint, connector):
    model, draw = checkpoint("qwen3_moe"), random.Random(0)
    with Servers() as servers:
        ffn = start_ffn(servers, model, 0, *SMALL)
        attention_only(servers, model, "--connector", connector, *SMALL)
        with Streams(servers, model) as streams:
            for _ in range(20):
                time.sleep(draw.uniform(0, 0.5))
                ffn.process.kill()
                servers.supervisor.stop([ffn], 0)
                ffn = start_ffn(servers, model, 0, *SMALL)
                streams.flowing()
        print(f"{failovers(servers)} of 20 kills left a request unanswered")
        assert failovers(servers) >= 5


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
