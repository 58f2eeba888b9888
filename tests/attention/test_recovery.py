"""FFN ranks that die, freeze, drain and return, as real processes with the toy model."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest

from afdserve.errors import ExchangeError, Refused
from afdserve.exchange.lane import host as lane
from afdserve.exchange.lane.doorbell import PollPolicy
from afdserve.exchange.transports.local.ffn_end import MappedLane
from afdserve.ffn.attachments import Attachments
from tests import toy
from tests.toy import Deployment, assert_answers, eventually

RECOVERING = ("local", "network")
QUICK = {"peer_timeout_s": 2}


def serving(exchange):
    return [link.slot for link in exchange.links if link.attached]


def start_unanswered(pool, exchange, ffn):
    """A request that the frozen rank `ffn` was asked for."""
    ffn.process.send_signal(signal.SIGSTOP)
    eventually(lambda: psutil.Process(ffn.process.pid).status() == psutil.STATUS_STOPPED)
    future = pool.submit(assert_answers, exchange, 7, 7, 1)
    eventually(lambda: exchange.lanes[0].memory.unanswered(0, 0))
    return future


@pytest.mark.parametrize("connector", RECOVERING)
def test_a_restarted_rank_answers_the_request_that_was_waiting(connector):
    with ThreadPoolExecutor() as pool, Deployment(connector=connector) as d:
        first, exchange = d.ffn_process(), d.attention()
        assert_answers(exchange, 3)
        waiting = start_unanswered(pool, exchange, first)
        first.process.kill()
        first.process.wait()
        d.ffn()
        waiting.result(60)
        assert exchange.counters.failovers == 1
        assert_answers(exchange, 5)


@pytest.mark.parametrize("connector", RECOVERING)
def test_a_replica_takes_over_from_a_frozen_rank_whose_late_answer_is_not_used(connector):
    settings = {"connector": connector, "ffn_replicas": 2, "connector_extra_config": QUICK}
    with ThreadPoolExecutor() as pool, Deployment(**settings) as d:
        frozen, replica, exchange = d.ffn_process(0), d.ffn(1), d.attention()
        eventually(lambda: serving(exchange) == [0, 1], 90)
        assert_answers(exchange, 3)
        start_unanswered(pool, exchange, frozen).result(60)
        assert exchange.counters.failovers == 1 and replica.report()[0]["requests"] == 1

        frozen.process.send_signal(signal.SIGCONT)
        seed, deadline = 0, time.monotonic() + 60
        while d.status().of("ffn")[0]["requests"] < 10:
            assert time.monotonic() < deadline, "the thawed rank was never used again"
            assert_answers(exchange, 1 + seed % 9, seed := seed + 1, seed % toy.LAYERS)


def test_a_rank_that_is_only_busy_is_not_given_up():
    slow = threading.Event()
    with Deployment(ffn_replicas=2, connector_extra_config=QUICK) as d:
        d.ffn(0, before=lambda: slow.is_set() and time.sleep(2.5 * QUICK["peer_timeout_s"]))
        replica, exchange = d.ffn(1), d.attention()
        eventually(lambda: serving(exchange) == [0, 1])
        slow.set()
        assert_answers(exchange, 3)
        assert exchange.counters.failovers == replica.report()[0]["requests"] == 0


def test_a_rank_whose_experts_hang_ends_and_a_replica_answers():
    with Deployment(ffn_replicas=2) as d:
        hanging, _, exchange = d.ffn_process(0, TOY_HANGS="1"), d.ffn(1), d.attention()
        eventually(lambda: serving(exchange) == [0, 1], 90)
        assert_answers(exchange, 3)
        assert exchange.counters.failovers == 1 and hanging.process.wait(30) == 1
        assert "has not finished a batch" in hanging.describe_exit()


def test_one_rank_under_two_names_is_refused():
    with Deployment() as d:
        d.ffn()
        names = f"127.0.0.1:{d.config.port},localhost:{d.config.port}"
        with pytest.raises(Refused, match="the same process as FFN rank"):
            d.attention(ffn_endpoints=names)


def test_a_rank_that_takes_the_lanes_by_no_transport_is_refused_at_once(monkeypatch):
    def decline(*_):
        raise RuntimeError("no way")

    monkeypatch.setattr(Attachments, "open", decline)
    with Deployment() as d, pytest.raises(Refused, match="network connector failed: no way"):
        d.ffn()
        d.attention()


def test_replicas_share_the_load_and_can_be_replaced_one_at_a_time():
    with Deployment(ffn_replicas=2) as d:
        replicas = [d.ffn(0)]
        exchanges = [d.attention(rank) for rank in range(2)]
        replicas.append(d.ffn(1))
        for leaving in (0, 1, 0):
            for exchange in exchanges:
                eventually(lambda exchange=exchange: serving(exchange) == [0, 1])
                assert_answers(exchange, 4)
            eventually(lambda: all(replica.report()[0]["requests"] for replica in replicas))
            replicas[leaving].stop()
            for exchange in exchanges:
                eventually(lambda e=exchange, stays=1 - leaving: serving(e) == [stays])
                assert_answers(exchange, 4)
            replicas[leaving] = d.ffn(leaving)


def test_separate_servers_share_the_replicas_though_each_is_rank_0():
    with Deployment(ffn_replicas=2) as d:
        replicas = d.ffn(0), d.ffn(1)

        def join():
            exchange = d.attention(0)
            eventually(lambda: serving(exchange) == [0, 1])
            assert_answers(exchange, 4)
            return exchange

        def requests():
            return [replica.report()[0]["requests"] for replica in replicas]

        _, leaving = join(), join()
        eventually(lambda: requests() == [1, 1])
        leaving.close()
        eventually(lambda: [replica.report()[0]["lanes"] for replica in replicas] == [1, 1])
        join()
        eventually(lambda: requests() == [1, 2])


def test_a_stopped_rank_answers_the_batch_that_it_began():
    with Deployment(recovery_timeout_s=1) as d:
        ffn = d.ffn(before=lambda: ffn.stop() or time.sleep(0.3))
        assert_answers(d.attention(), 3)
        eventually(lambda: d.status().unserved_shards)


def test_a_rank_that_returns_with_other_weights_is_refused_and_the_request_fails_by_shard():
    with Deployment(num_ffn_ranks=2, recovery_timeout_s=1) as d:
        d.ffn(0)
        lost, exchange = d.ffn(1), d.attention()
        lost.stop()
        eventually(lambda: serving(exchange) == [0])
        d.ffn(1, identity=msgspec.structs.replace(toy.IDENTITY, checkpoint="other weights"))
        eventually(lambda: "checkpoint differs" in exchange.links[1].problem)
        with pytest.raises(ExchangeError, match=r"shard 1 \(experts 3 to 6\)"):
            assert_answers(exchange, 4)


def test_a_rank_that_keeps_returning_without_answering_does_not_hold_a_request(monkeypatch):
    def broken(lane):
        raise OSError("the lane cannot be read")

    monkeypatch.setenv("AFD_PLAIN_LOOP", "1")
    with Deployment(recovery_timeout_s=1) as d:
        d.ffn()
        exchange = d.attention()
        monkeypatch.setattr(MappedLane, "take", broken)
        with pytest.raises(ExchangeError, match="shard 0"):
            assert_answers(exchange, 2)


def test_an_outage_with_no_request_waiting_costs_nothing():
    with Deployment(recovery_timeout_s=0.2) as d:
        first, exchange = d.ffn(), d.attention()
        assert_answers(exchange, 2)
        first.stop()
        eventually(lambda: not serving(exchange))
        time.sleep(1)
        d.ffn()
        eventually(lambda: serving(exchange))
        assert_answers(exchange, 2)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fault: fault.name)
def test_on_collective_a_lost_peer_is_a_clear_failure(fault):
    with Deployment(connector="collective", connector_extra_config=QUICK) as d:
        ffn, exchange = d.ffn_process(), d.attention()
        assert_answers(exchange, 2)
        ffn.process.send_signal(fault)
        with pytest.raises(ExchangeError, match=r"Lost FFN rank 0 .* cannot recover"):
            for _ in range(1000):
                assert_answers(exchange, 2)


def test_on_collective_the_ffn_rank_outlives_an_attention_rank():
    with Deployment(connector="collective") as d:
        ffn, leaving, staying = d.ffn(), d.attention(0), d.attention(1)
        assert_answers(leaving, 2)
        leaving.close()
        eventually(lambda: ffn.report()[0]["lanes"] == 1)
        assert_answers(staying, 2)


@pytest.mark.parametrize("connector", ["local", "network", "collective"])
def test_an_idle_rank_sleeps_stays_ready_and_exits_on_sigterm(connector):
    with Deployment(connector=connector, connector_extra_config={"peer_timeout_s": 1.5}) as d:
        ffn, exchange = d.ffn_process(), d.attention()
        assert_answers(exchange, 2)
        process = psutil.Process(ffn.process.pid)
        before = sum(process.cpu_times()[:2])
        time.sleep(3)
        assert sum(process.cpu_times()[:2]) - before < 0.3, "it must not spin"
        assert_answers(exchange, 2)
        assert exchange.counters.failovers == 0
        ffn.process.terminate()
        assert ffn.process.wait(10) == 0


def test_a_request_wakes_both_sides_without_waiting_for_a_poll(monkeypatch):
    monkeypatch.setattr(PollPolicy, "SLEEP_S", 3600)
    monkeypatch.setattr(lane, "CHECK_INTERVAL_S", 3600)
    with ThreadPoolExecutor() as pool, Deployment() as d:
        d.ffn()
        exchange = d.attention()
        d.callback(exchange.lanes[0].doorbell.ring)
        d.callback(exchange.close)
        time.sleep(2 * PollPolicy.SPIN_S)
        pool.submit(assert_answers, exchange, 2).result(30)
