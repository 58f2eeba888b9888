"""What only the `network` transport has: the FP8 payload, and transfers that outlive a link."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import psutil
import pytest
import torch

from afdserve.errors import Refused
from afdserve.exchange.control import handshake, messages
from afdserve.exchange.control.lane_messages import Attached, AttachNetwork, Dispatch
from afdserve.exchange.control.messages import Caller
from afdserve.exchange.transports.network import ffn_end as network
from afdserve.exchange.transports.network import fp8, nixl_agent
from afdserve.exchange.transports.network.relayed_lane import row_runs
from afdserve.ports import free_ports
from tests import toy
from tests.toy import Deployment, assert_answers, eventually

FP8 = {"network_fp8": True, "lane_tokens": 40}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def round_trip(rows, chosen=None):
    memory = torch.empty(rows.shape, dtype=torch.bfloat16, device=rows.device)
    packed, result = fp8.PackedRows(memory, *rows.shape), torch.full_like(rows, 7)
    result.cpu()  # Waits for the device, as the packing has a stream of its own.
    packed.pack(rows, chosen)
    packed.unpack(result, chosen)
    return result.cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 50), (fp8.CHUNK_ROWS + 3, 64)])
def test_each_value_keeps_four_significant_bits_whatever_its_row_holds(device, dtype, shape):
    draw = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-3, 4, shape[0])[:, None]
    rows = (torch.randn(shape, generator=draw) * sizes).to(dtype)
    sent = rows.to(device, copy=True)
    error = (round_trip(sent).float() - rows.float()).abs()
    subnormal_step = rows.float().abs().amax(1, keepdim=True) / fp8.LARGEST / 512
    bound = rows.float().abs() * (1 / 16 + torch.finfo(dtype).eps) + subnormal_step
    assert (error <= bound).all() and error.any()
    assert sent.cpu().equal(rows)


@pytest.mark.parametrize("device", DEVICES)
def test_every_fp8_value_and_a_row_of_zeros_arrive_exactly(device):
    values = torch.arange(256, dtype=torch.uint8).view(fp8.E4M3).float().nan_to_num()
    rows = torch.stack([values, values / 1024, values * 0])
    torch.testing.assert_close(round_trip(rows.to(device)), rows, rtol=1e-6, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_only_chosen_rows_travel_and_a_bad_value_stays_in_its_row(device):
    rows = torch.ones(5, 16)
    rows[0, 3], rows[2, 0] = torch.nan, torch.inf
    result = round_trip(rows.to(device), torch.tensor([0, 2, 3]))
    assert not result[[0, 2]].isfinite().any()
    assert result[3].allclose(rows[3]) and (result[[1, 4]] == 7).all()


@pytest.mark.parametrize(
    ("needed", "runs"),
    [("111", [(0, 0, 30)]), ("0110", [(10, 0, 20)]), ("10011", [(0, 0, 10), (30, 10, 20)])],
)
def test_runs_are_packed_at_the_far_end(needed, runs):
    assert row_runs(np.array([flag == "1" for flag in needed]), 10) == runs


def test_without_fp8_the_attach_message_does_not_mention_it():
    assert b"fp8" not in messages.encode(AttachNetwork(1, 16)) + messages.encode(Attached("NIXL"))


@pytest.fixture(scope="module")
def ranks():
    with Deployment(connector="network", num_ffn_ranks=3) as d:
        ffn = [d.ffn(rank) for rank in range(3)]
        yield d, d.attention(lanes=2, connector_extra_config=FP8), ffn


def assert_near_answers(exchange, tokens, lane=0):
    request = toy.batch(tokens, seed=tokens)
    exchange.ring()
    answer = exchange.compute(1, *(part.to(exchange.device) for part in request), lane=lane).cpu()
    exchange.check()
    wanted = toy.expected(1, *request)
    errors = (answer - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors.min() > 1e-3 and errors.max() < 0.2 and errors.mean() < 0.08


@pytest.mark.parametrize("tokens", [1, 40, 93])
def test_fp8_answers_are_near_the_exact_ones(ranks, tokens):
    assert_near_answers(ranks[1], tokens, lane=tokens % 2)


@pytest.mark.gpu
def test_fp8_between_a_gpu_and_shards_on_a_gpu_and_a_cpu():
    with Deployment(connector="network", num_ffn_ranks=2, connector_extra_config=FP8) as d:
        d.ffn_process(0, "cuda:0")
        d.ffn(1)
        exchange = d.attention(device=torch.device("cuda", 0))
        for tokens in (1, 40, 93):
            assert_near_answers(exchange, tokens)


def test_a_replacement_answers_an_fp8_request_from_the_untouched_lane(ranks):
    deployment, exchange, ffn = ranks
    request = toy.batch(9)
    before = exchange.compute(0, *request)
    ffn[1].stop()
    eventually(lambda: not exchange.links[1].attached)
    assert exchange.compute(0, *request, meanwhile=lambda: deployment.ffn(1)).equal(before)


def test_an_fp8_peer_is_held_to_its_lane(ranks):
    channel, _ = handshake.dial(ranks[0].config.endpoint(0), Caller(5, "h", 1, "s"), toy.IDENTITY)
    with contextlib.closing(channel):
        channel.send(AttachNetwork(1, 16, fp8=True))
        assert channel.expect(Attached, 60).fp8
        channel.send(Dispatch(0, 0, 17, bytes(24 * 17)))
        with pytest.raises(Refused, match="17 tokens are more"):
            channel.receive(30)


def test_an_ffn_rank_that_ignores_the_request_for_fp8_is_refused(ranks, monkeypatch):
    exchange = ranks[1]
    accept, link = network.End.accept, exchange.links[0]

    def ignoring(self, message, channel):
        return accept(self, msgspec.structs.replace(message, fp8=False), channel)

    with monkeypatch.context() as patch:
        patch.setattr(network.End, "accept", ignoring)
        link.channel.shutdown()
        eventually(lambda: link.refused and "network_fp8" in link.problem)
    assert_near_answers(exchange, 5)


FREEZES_BEFORE_ITS_SECOND_ANSWER_IS_READ = """
import itertools, os, signal, time
from afdserve.exchange.transports.network.ffn_end import CopiedLane
from afdserve.ports import free_ports
from tests import toy

def answered(self, request, real=CopiedLane.answered, count=itertools.count()):
    if next(count) != 1:
        real(self, request)
    elif not os.fork():
        os.kill(os.getppid(), signal.SIGSTOP)
        time.sleep(0.3)
        real(self, request)
        os._exit(0)

CopiedLane.answered = answered
toy.main()
"""


@pytest.fixture
def stuck_read():
    """A deployment, its frozen FFN process, an attention rank, and the request being read."""
    settings = {"connector": "network", "connector_extra_config": {"peer_timeout_s": 5}}
    with ThreadPoolExecutor() as pool, Deployment(**settings) as d:
        script = [sys.executable, "-c", FREEZES_BEFORE_ITS_SECOND_ANSWER_IS_READ]
        ffn = d.enter_context(subprocess.Popen([*script, json.dumps(d.settings), "0", "cpu"]))
        d.callback(ffn.kill)
        exchange = d.attention()
        assert_answers(exchange, 3)
        waiting = pool.submit(assert_answers, exchange, 3000, 1)
        eventually(lambda: psutil.Process(ffn.pid).status() == psutil.STATUS_STOPPED)
        time.sleep(1)
        yield d, ffn, exchange, waiting


@pytest.mark.slow
def test_the_relay_outlives_a_read_that_ends_after_its_link(stuck_read):
    _, ffn, exchange, waiting = stuck_read
    relay = exchange.ends[-1].relay._running[0]
    eventually(lambda: not exchange.links[0].attached)
    ffn.send_signal(signal.SIGCONT)
    waiting.result(120)
    assert_answers(exchange, 300, seed=2)
    assert relay.poll() is None


@pytest.mark.slow
def test_a_late_read_does_not_overwrite_the_answer_of_a_replacement(stuck_read):
    deployment, ffn, exchange, waiting = stuck_read
    relay, memory = exchange.ends[-1].relay._running[0], exchange.lanes[0].memory
    exchange.links[0].endpoint = deployment.ffn(port=free_ports()).listener.endpoint
    waiting.result(120)
    assert_answers(exchange, 300, seed=2)
    before = memory.payload.data.clone()
    ffn.send_signal(signal.SIGCONT)
    time.sleep(2)
    assert memory.payload.data.equal(before)
    assert relay.poll() == 1


@pytest.mark.slow
def test_an_ffn_rank_outlives_an_attention_rank_that_leaves_during_a_read(stuck_read):
    deployment, ffn, exchange, _ = stuck_read
    threading.Timer(0.3, ffn.send_signal, [signal.SIGCONT]).start()
    exchange.close()
    time.sleep(2)
    assert ffn.poll() is None and not deployment.status().unserved_shards


def test_a_rank_that_took_loopback_for_its_interface_names_the_setting_to_others(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    monkeypatch.setattr(nixl_agent, "_rdma_devices", list)
    with Deployment(connector="network") as d:
        d.ffn()
        assert_answers(d.attention(0), 3)
        monkeypatch.setattr(nixl_agent, "interface_of", lambda address: "eth7")
        with pytest.raises(Refused, match='network_interface to "lo,eth7"'):
            d.attention(1)
