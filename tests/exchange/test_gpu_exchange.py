"""The exchange on a CUDA device with a toy model: graphs, mixed hardware, and dying peers."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from afdserve.backends import backend_of
from afdserve.backends.cuda import CudaBackend
from afdserve.backends.devices import nccl_on_one_card
from afdserve.errors import ExchangeError
from tests import toy
from tests.exchange import fp8_rank
from tests.toy import Deployment, assert_answers, eventually

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
QUICK = {"peer_timeout_s": 3}


class Step:
    """A captured pass through every layer, with inputs that can be changed between replays."""

    def __init__(self, exchange, tokens):
        self.exchange, self.request = exchange, toy.batch(tokens, 0, GPU)
        assert_answers(exchange, tokens)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.answers = [exchange.compute(layer, *self.request) for layer in range(toy.LAYERS)]

    def launch(self, seed):
        for part, fresh in zip(self.request, toy.batch(len(self.request[0]), seed), strict=True):
            part.copy_(fresh)
        self.exchange.ring()
        self.graph.replay()

    def verify(self, real=None):
        torch.cuda.synchronize()
        self.exchange.check()
        for layer, answer in enumerate(self.answers):
            wanted = toy.expected(layer, *self.request)
            wanted[len(wanted) if real is None else real :] = 0
            torch.testing.assert_close(answer.cpu(), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("connector", "backend"), [("local", "auto"), ("network", "tcp"), ("network", "nixl")]
)
@pytest.mark.parametrize("ffn_device", ["cuda:0", "cpu"])
def test_graphs_and_eager_batches_share_a_lane(connector, backend, ffn_device):
    extra = {"lane_tokens": 1500, "network_backend": backend}
    with Deployment(connector=connector, num_ffn_ranks=2, connector_extra_config=extra) as d:
        for rank in range(2):
            d.ffn_process(rank, ffn_device)
        exchange = d.attention(device=GPU)
        step = Step(exchange, 8)
        for seed in range(20):
            step.launch(seed)
            step.verify()
        # A long prefill, in pieces and beyond the FFN rank's graphs, moves no captured buffer.
        assert_answers(exchange, 1700)
        exchange.lanes[0].set_padding(8, 5)
        step.launch(99)
        step.verify(real=5)


@pytest.mark.parametrize("connector", ["local", "network"])
def test_many_shards_share_their_waits_and_far_ones_their_matrices(connector):
    with Deployment(connector=connector, num_ffn_ranks=toy.EXPERTS) as d:
        for rank in range(toy.EXPERTS):
            d.ffn(rank)
        step = Step(d.attention(device=GPU), 2)
        assert bool(step.exchange.lanes[0].memory.common) == (connector == "network")
        for seed in range(10):
            step.launch(seed)
            step.verify()
        assert_answers(step.exchange, 700)


def test_rows_that_dispatch_quantises_give_the_same_bits_on_every_transport(monkeypatch):
    if not backend_of(GPU).quantises_rows:
        pytest.skip("our block-FP8 kernel needs Hopper")
    for name, value in nccl_on_one_card("attention").items():
        monkeypatch.setenv(name, value)
    identity = fp8_rank.identity("bfloat16")
    requests = [fp8_rank.batch(tokens, identity.dtype, GPU) for tokens in (1, 37, 3000)]
    with Deployment() as d:
        command = [sys.executable, "-m", fp8_rank.__name__, json.dumps(d.settings)]
        ffn = d.enter_context(subprocess.Popen(command, env=os.environ | nccl_on_one_card("ffn")))
        d.callback(ffn.kill)

        def answers(rank, connector, fp8_rows):
            monkeypatch.setattr(CudaBackend, "quantises_rows", fp8_rows)
            exchange = d.attention(rank, identity, GPU, connector=connector)
            assert exchange.lanes[0].context.fp8_rows == fp8_rows
            exchange.ring()
            result = torch.cat([exchange.compute(0, *request) for request in requests]).cpu()
            exchange.check()
            return result

        exact = answers(0, "local", False)
        assert exact.isfinite().all() and exact.any(1).all()
        for rank, connector in enumerate(("local", "network", "collective"), 1):
            assert answers(rank, connector, True).equal(exact), connector


@pytest.mark.parametrize("ffn_device", ["cuda:0", "cpu"])
def test_collective(monkeypatch, ffn_device):
    for name, value in nccl_on_one_card("attention").items():
        monkeypatch.setenv(name, value)
    with Deployment(connector="collective") as d:
        d.ffn_process(0, ffn_device, **nccl_on_one_card("ffn"))
        exchange = d.attention(device=GPU, lanes=2)
        assert exchange.links[0].attached.backend == ("Gloo" if ffn_device == "cpu" else "NCCL")
        for seed, tokens in enumerate((1, 37, 5, 2000)):
            assert_answers(exchange, tokens, seed, lane=seed % 2)


@pytest.mark.parametrize("connector", ["local", "network"])
def test_a_replacement_answers_the_replay_that_a_killed_rank_left_waiting(connector):
    with Deployment(connector=connector) as d:
        first = d.ffn_process(0, "cuda:0")
        step = Step(d.attention(device=GPU), 4)
        first.process.send_signal(signal.SIGSTOP)
        step.launch(1)
        eventually(lambda: step.exchange.lanes[0].memory.unanswered(0, 0))
        first.process.kill()
        first.process.wait()
        d.ffn_process(0, "cuda:0")
        step.verify()
        assert step.exchange.counters.failovers == 1


@pytest.mark.parametrize("connector", ["local", "network"])
def test_a_replica_answers_for_a_frozen_rank_which_idles_once_it_thaws(connector):
    with Deployment(connector=connector, ffn_replicas=2, connector_extra_config=QUICK) as d:
        ranks = [d.ffn_process(rank, "cuda:0") for rank in range(2)]
        step = Step(exchange := d.attention(device=GPU), 4)
        for seed in range(3):
            eventually(lambda: all(link.attached for link in exchange.links), 60)
            time.sleep(0.5)  # For the route to settle.
            frozen = psutil.Process(ranks[exchange.lanes[0].memory.route[False][0]].process.pid)
            frozen.suspend()
            step.launch(seed)
            step.verify()
            frozen.resume()
            assert exchange.counters.failovers == seed + 1
        eventually(lambda: all(link.attached for link in exchange.links), 60)
        step.launch(9)
        step.verify()
        time.sleep(1)
        before = sum(frozen.cpu_times()[:2])
        time.sleep(3)
        assert sum(frozen.cpu_times()[:2]) - before < 0.15


BEREAVED = """
import json, os, sys, torch
from tests import toy
exchange = toy.Deployment(**json.loads(sys.argv[1])).attention(device=torch.device("cuda", 0))
toy.assert_answers(exchange, 2)
os.kill(int(sys.argv[2]), int(sys.argv[3]))
try:
    for _ in range(1000):
        toy.assert_answers(exchange, 2)
except Exception as error:
    print(repr(error), flush=True)
os._exit(0)  # As an engine's end does, this ends NCCL's wait.
"""


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fault: fault.name)
def test_over_nccl_a_lost_peer_is_a_clear_failure(fault):
    with Deployment(connector="collective", connector_extra_config=QUICK) as d:
        ffn = d.ffn_process(0, "cuda:0", **nccl_on_one_card("ffn")).process
        d.callback(ffn.kill)
        arguments = map(str, (json.dumps(d.settings), ffn.pid, int(fault)))
        said = subprocess.check_output(
            [sys.executable, "-c", BEREAVED, *arguments],
            env=os.environ | nccl_on_one_card("attention"), text=True, timeout=90,
        )  # fmt: skip
        assert re.search(r"ExchangeError.*Lost FFN rank 0 .* cannot recover", said)


def test_a_shard_that_stays_away_releases_the_stream_and_fails_the_step():
    with Deployment(recovery_timeout_s=1) as d:
        ffn = d.ffn_process(0, "cuda:0")
        step = Step(d.attention(device=GPU), 4)
        ffn.process.kill()
        ffn.process.wait()
        step.launch(1)
        with pytest.raises(ExchangeError, match="shard 0"):
            step.verify()


DOOMED = """
import json, sys, torch
from tests import toy
exchange = toy.Deployment(**json.loads(sys.argv[1])).attention(1, device=torch.device("cuda", 0))
toy.assert_answers(exchange, 300)
print("busy", flush=True)
for _ in range(10_000):
    toy.assert_answers(exchange, 300)
"""


@pytest.mark.parametrize("connector", ["local", "network"])
def test_the_ffn_rank_outlives_a_killed_attention_rank(connector):
    with Deployment(connector=connector) as d:
        ffn = d.ffn_process(0, "cuda:0")
        command = [sys.executable, "-c", DOOMED, json.dumps(d.settings)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as doomed:
            d.callback(doomed.kill)
            step = Step(d.attention(device=GPU), 4)
            assert any("busy" in line for line in doomed.stdout)
            threading.Timer(0.1, doomed.kill).start()
            while len(d.status().of("attention")) > 1:
                step.launch(2)
                step.verify()
        for seed in range(10):
            step.launch(seed)
            step.verify()
        assert ffn.alive
