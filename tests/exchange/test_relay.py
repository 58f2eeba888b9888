"""The relay process, and NIXL's transfers, which outlive a link. NIXL runs over TCP."""

import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from afdserve.errors import Refused
from afdserve.exchange.control.lane_messages import AttachNetwork
from afdserve.exchange.control.messages import Caller
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.transports.connection import Connection, NoRoom
from afdserve.exchange.transports.network import ffn_end as network
from afdserve.exchange.transports.network import nixl_agent
from afdserve.exchange.transports.network.relay_process import MAX_REJOINS
from afdserve.ports import free_ports
from tests import toy
from tests.toy import Deployment, assert_answers, eventually


def with_nixl(layout=None, **extra):
    extra["network_backend"] = "nixl"
    return Deployment(connector="network", connector_extra_config=extra, **layout or {})


def relay_of(exchange):
    return exchange.ends[-1].relay._running[0]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fault: fault.name)
def test_a_dead_or_frozen_relay_is_replaced(fault):
    with ThreadPoolExecutor() as pool, with_nixl(peer_timeout_s=1) as d:
        d.ffn(connector_extra_config={"network_backend": "nixl"})
        exchange = d.attention()
        assert_answers(exchange, 2)
        (first := relay_of(exchange)).send_signal(fault)
        pool.submit(assert_answers, exchange, 6).result(90)
        assert first.poll() == -signal.SIGKILL


def test_the_relay_polls_a_lane_that_cannot_ring_and_carries_it_over_tcp(monkeypatch):
    """As it does for a GPU."""
    with Deployment(connector="network", num_ffn_ranks=2) as d:
        for rank in range(2):
            d.ffn(rank)
        exchange = d.attention()
        monkeypatch.setattr(exchange.backend, "graphs", True)
        monkeypatch.setattr(exchange._failover, "ring", lambda slot: None)
        for link in exchange.links:
            link.channel.shutdown()
        eventually(lambda: all(isinstance(x.doorbell, Doorbell) for x in exchange.links), 90)
        assert [link.attached.backend for link in exchange.links] == ["TCP", "TCP"]
        for seed, tokens in enumerate((1, 1, 37, 4000)):
            assert_answers(exchange, tokens, seed)


def attach_a_lane(deployment):
    caller = Caller(5, "h", 1, "s")
    connection = Connection(0, deployment.config.endpoint(0), caller, toy.IDENTITY)
    connection.dial(connection.endpoint)
    deployment.callback(connection.channel.close)
    return connection.offer(AttachNetwork(1, 4096))


def test_a_departed_ranks_copy_rests_and_is_then_freed(monkeypatch):
    timers = []
    monkeypatch.setattr(threading.Timer, "start", lambda timer: timers.append(timer))
    with with_nixl(max_lane_mib=2) as d:
        ffn, leaving = d.ffn(), d.attention()
        attachments = ffn._serving[1]
        assert leaving.links[0].attached.backend == "NIXL over TCP"
        assert_answers(leaving, 4000)
        size = attachments.bytes
        leaving.close()
        (timer,) = eventually(lambda: timers)
        assert (attachments.bytes, attachments.resting_bytes) == (0, size)
        with pytest.raises(NoRoom, match="still resting") as refusal:
            attach_a_lane(d)
        assert refusal.value.passing

        timer.function(*timer.args).result(30)
        (hollow,) = attachments._ends["network"]._hollow
        assert attachments.resting_bytes == 0 and not hollow.data.any()
        assert attach_a_lane(d).backend == "TCP"


@pytest.mark.parametrize("backend", ["auto", "tcp"])
def test_only_an_ffn_rank_that_is_set_to_nixl_takes_it_over_tcp(backend):
    with with_nixl() as d:
        ffn = d.ffn(connector_extra_config={"network_backend": backend})
        with pytest.raises(Refused, match=f'network_backend is "{backend}".* no NIXL over TCP'):
            d.attention()
        assert ffn._serving[1]._ends["network"]._agent is None


def test_a_rank_that_took_loopback_for_its_interface_names_the_setting_to_others(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    agent = nixl_agent.Agent(None, "127.0.0.1", passive=False)
    monkeypatch.setattr(nixl_agent, "interface_of", lambda address: "eth7")
    with pytest.raises(Refused, match='network_interface to "lo,eth7"'):
        agent.check_serves("192.0.2.1")


FREEZES_BEFORE_ITS_SECOND_ANSWER_IS_READ = """
import itertools, os, signal, time
from afdserve.exchange.transports.network.copied_lane import CopiedLane
from tests import toy

def answered(self, request, real=CopiedLane.answered, count=itertools.count()):
    if next(count) != 1:
        real(self, request)
    elif not os.fork():
        os.kill(os.getppid(), signal.SIGSTOP)
        time.sleep(0.3)
        real(self, request)
        os._exit(0)

CopiedLane.answered, os.environ["AFD_PLAIN_LOOP"] = answered, "1"
toy.main()
"""


@pytest.fixture
def stuck_read(request):
    """A deployment, its frozen FFN process, an attention rank, and the request being read."""
    layout = getattr(request, "param", None)
    with ThreadPoolExecutor() as pool, with_nixl(layout, peer_timeout_s=5) as d:
        for rank in range(1, d.config.shards()):
            d.ffn(rank)
        script = [sys.executable, "-c", FREEZES_BEFORE_ITS_SECOND_ANSWER_IS_READ]
        ffn = d.enter_context(subprocess.Popen([*script, json.dumps(d.settings), "0", "cpu"]))
        d.callback(ffn.kill)
        exchange = d.attention()
        assert_answers(exchange, 30)
        waiting = pool.submit(assert_answers, exchange, 3000, 1)
        eventually(lambda: psutil.Process(ffn.pid).status() == psutil.STATUS_STOPPED)
        time.sleep(1)
        yield d, ffn, exchange, waiting


@pytest.mark.slow
def test_the_relay_outlives_a_read_that_ends_after_its_link(stuck_read):
    _, ffn, exchange, waiting = stuck_read
    relay = relay_of(exchange)
    eventually(lambda: not exchange.links[0].attached)
    ffn.send_signal(signal.SIGCONT)
    waiting.result(120)
    assert_answers(exchange, 300, seed=2)
    assert relay.poll() is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "stuck_read",
    [{}, {"num_ffn_ranks": 4, "ffn_replicas": 2}],
    ids=["own", "common"],
    indirect=True,
)
def test_a_late_read_does_not_overwrite_the_answer_of_a_replacement(stuck_read):
    deployment, ffn, exchange, waiting = stuck_read
    relay, memory = relay_of(exchange), exchange.lanes[0].memory
    if memory.common:
        deployment.ffn(4)
    else:
        exchange.links[0].aim(deployment.ffn(port=free_ports()).listener.endpoint)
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
    relay = relay_of(exchange)
    exchange.close()
    time.sleep(3)
    ffn.send_signal(signal.SIGCONT)
    assert relay.wait(30) == 0
    time.sleep(2)
    assert ffn.poll() is None and not deployment.status().unserved_shards


@pytest.mark.slow
def test_a_link_that_keeps_breaking_does_not_use_up_descriptors(monkeypatch):
    monkeypatch.setattr(network, "QUARANTINE_S", 0)
    with with_nixl() as d:
        d.ffn()
        exchange, process, counts = d.attention(), psutil.Process(), []
        (link,) = exchange.links
        for seed in range(3 * MAX_REJOINS):
            assert_answers(exchange, 3, seed)
            counts.append(process.num_fds())
            (broken := link.channel).shutdown()
            eventually(lambda broken=broken: link.channel is not broken and link.attached, 120)
    assert max(counts) - counts[0] < 2 * MAX_REJOINS
