"""Both loops on real lanes, with an executor on their own thread and with one that has a queue."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from afdserve.errors import AfdError, ConfigError
from afdserve.exchange.lane import layout
from afdserve.exchange.lane.base import Routed
from afdserve.exchange.lane.doorbell import Doorbell, PollPolicy
from afdserve.exchange.transports.local.ffn_end import MappedLane
from afdserve.exchange.transports.network.copied_lane import CopiedLane, Fp8Lane
from afdserve.ffn import choice, loop, scheduler
from afdserve.ffn.compiled import library
from afdserve.ffn.executor import IN_FLIGHT
from afdserve.ffn.rank import FfnRank
from tests import toy
from tests.ffn.stand_in_device import StandInDevice, tensor_at
from tests.toy import Deployment, assert_answers, eventually

PATIENT = {"connector_extra_config": {"sync_wait_ms": 10_000, "piece_tokens": 1000}}


def queued_ffn(d, rank=0, before=lambda: None, streams=1):
    server = FfnRank(d.config, rank)
    server.identify(toy.IDENTITY)
    server.device = StandInDevice(server, before, streams)
    d.callback(server.device.stream.shutdown)
    return d._serve(server, server.device)


@pytest.fixture(params=[Deployment.ffn, queued_ffn], ids=["eager", "queued"])
def start_ffn(request, each_loop):
    return request.param


class Gate:
    """Holds each batch until it is let through."""

    def __init__(self):
        self.reached, self.open = threading.Semaphore(0), threading.Semaphore(0)

    def __call__(self):
        self.reached.release()
        assert self.open.acquire(timeout=30)


def dispatch(exchange, layer, request):
    exchange.lanes[0].dispatch(layer, Routed(*request), range(len(request[0])))


def answer_all(exchanges, layer, sizes):
    with ThreadPoolExecutor(len(sizes)) as pool:
        list(pool.map(assert_answers, exchanges, sizes, range(len(sizes)), [layer] * len(sizes)))


def counted(ffn, requests):
    return eventually(lambda: (now := ffn.report()[0])["requests"] == requests and now)


@pytest.mark.parametrize("third", ["local", "collective"])
def test_requests_share_a_batch_and_each_gets_its_own_rows(start_ffn, each_loop, third):
    with Deployment(**PATIENT) as d:
        ffn = start_ffn(d)
        exchanges = [d.attention(0), d.attention(1), d.attention(2, connector=third, tenant="c")]
        for exchange in exchanges:  # From here on the others wait for it.
            assert_answers(exchange, 1, layer=0)
        answer_all(exchanges, 1, (5, 1, 3))
        answer_all(exchanges, 2, (2, 30, 7))  # More than any graph takes.
        own = counted(ffn, 9)
    assert (own["loop"], own["batches"], own["tokens"]) == (each_loop, 5, 51)
    assert own["batch_sizes"][:7] == [3, 0, 0, 0, 1, 0, 1]
    assert (own["tenants"]["c"]["requests"], own["tenants"]["c"]["tokens"]) == (3, 11)
    assert own["wait_timeouts"] == 0 and own["attention_seconds"] > 0
    for field in ("compute_seconds", "answer_seconds"):
        assert sum(x[field] for x in own["tenants"].values()) == pytest.approx(own[field])


@pytest.mark.parametrize("connector", ["local", "network"])
def test_pieces_land_on_their_own_rows(start_ffn, connector, monkeypatch):
    monkeypatch.setattr(scheduler, "DECODING_FOR_S", 600)
    with Deployment(connector=connector, connector_extra_config={"piece_tokens": 16}) as d:
        ffn, decode, prefills = start_ffn(d), d.attention(), [d.attention(), d.attention()]
        assert_answers(decode, 1)
        assert_answers(prefills[0], 70)
        assert counted(ffn, 2)["batches"] == 1 + 5
        answer_all(prefills, 1, (7, 8))
        assert counted(ffn, 4)["tokens"] == 1 + 70 + 15


@pytest.mark.parametrize("connector", ["local", "network"])
def test_a_lane_that_skips_the_shard_is_not_waited_for(start_ffn, connector):
    with Deployment(connector=connector, num_ffn_ranks=2, **PATIENT) as d:
        ffn, _ = start_ffn(d, 0), start_ffn(d, 1)
        staying, skipping = d.attention(0), d.attention(1)
        for exchange in (staying, skipping):
            assert_answers(exchange, 9)
        hidden, ids, weights = toy.batch(2)
        dispatch(skipping, 1, (hidden, ids.fill_(toy.EXPERTS - 1), weights))
        assert_answers(staying, 9, layer=1)
        assert counted(ffn, 3)["wait_timeouts"] == 0


@pytest.mark.parametrize("fault", ["tokens are more than", "is beyond the model's"])
def test_a_word_out_of_range_drops_that_lane_alone(start_ffn, fault):
    with Deployment() as d:
        start_ffn(d)
        good, bad = d.attention(0), d.attention(1)
        memory = bad.lanes[0].memory
        wrong = (0, memory.tokens + 1) if "tokens" in fault else (toy.LAYERS, 1)
        memory.request[0] = layout.next_request(0, *wrong)
        bad.ring()
        eventually(lambda: fault in bad.links[0].problem)
        assert memory.stamp[0] == 0
        assert_answers(good, 3)


def test_a_batch_that_overtakes_another_is_not_taken_for_it(each_loop):
    gate, arrivals = Gate(), itertools.count()
    with Deployment(connector_extra_config={"sync_wait_ms": 0}) as d:
        ffn = queued_ffn(d, before=lambda: next(arrivals) % 3 or gate(), streams=2)
        slow, quick = d.attention(0), d.attention(1)
        done = tensor_at(ffn.device.queue.done, torch.int64, IN_FLIGHT)
        for seed in range(2):  # The slow batch has each table in turn.
            requests = {slow: toy.batch(2, seed), quick: toy.batch(3, seed)}
            dispatch(slow, 1, requests[slow])
            assert gate.reached.acquire(timeout=30)
            dispatch(quick, 1, requests[quick])
            eventually(lambda: ffn.report()[0]["batches"] % 3 == 2 and done.sum() == 1)
            time.sleep(0.05)
            assert slow.lanes[0].memory.unanswered(0, 0)
            gate.open.release()
            for exchange, request in requests.items():
                exchange.lanes[0].combine(out := torch.empty_like(request[0]))
                torch.testing.assert_close(out, toy.expected(1, *request))
            assert_answers(quick, 1, layer=0)


def test_a_late_answer_is_stamped_and_wakes_nobody(start_ffn):
    with Deployment() as d:
        start_ffn(d, before=(gate := Gate()))
        exchange = d.attention()
        memory = exchange.lanes[0].memory
        dispatch(exchange, 1, toy.batch(2))
        late = memory.request[0]
        assert gate.reached.acquire(timeout=30)
        dispatch(exchange, 2, toy.batch(2))
        gate.open.release()
        assert gate.reached.acquire(timeout=30)
        assert (memory.stamp[0], memory.wake[0]) == (late, 0)
        gate.open.release()
        eventually(lambda: memory.wake[0] == layout.wake_value(2))
        assert memory.stamp[0] == memory.request[0]


def test_a_lane_that_cannot_ring_is_polled_until_the_rank_is_idle(start_ffn, monkeypatch):
    monkeypatch.setattr(MappedLane, "polled", property(lambda _: True, lambda *_: None), False)
    monkeypatch.setattr(PollPolicy, "SLEEP_S", 3600)
    monkeypatch.setattr(PollPolicy, "SPIN_S", 3600)
    with Deployment() as d:
        context = start_ffn(d)._serving[1].context
        memory = d.attention().lanes[0].memory
        for layer in range(toy.LAYERS):
            memory.request[0] = layout.next_request(memory.request[0], layer, 1)
            eventually(lambda: memory.stamp[0] == memory.request[0])
        monkeypatch.setattr(PollPolicy, "SPIN_S", 0)
        waits, wait = [], Doorbell.wait
        monkeypatch.setattr(Doorbell, "wait", lambda *args: (waits.append(args), wait(*args))[1])
        context.doorbell.ring()
        eventually(lambda: (context.doorbell, 3600) in waits)


def test_a_tenant_may_leave_while_the_device_has_its_rows(each_loop):
    with Deployment() as d:
        ffn = queued_ffn(d, before=(gate := Gate()))
        leaving, staying = d.attention(0), d.attention(1, tenant="staying")
        dispatch(leaving, 0, toy.batch(2))
        assert gate.reached.acquire(timeout=30)
        leaving.close()
        eventually(lambda: sum(x["lanes"] for x in ffn.report()[0]["tenants"].values()) == 1)
        gate.open.release(2)
        assert_answers(staying, 3)
        assert counted(ffn, 1)["tenants"]["staying"]["tokens"] == 3


@pytest.mark.parametrize("connector", ["local", "network"])
def test_a_rank_that_stops_answers_what_it_has_begun(each_loop, connector):
    with Deployment(connector=connector) as d:
        ffn = queued_ffn(d, before=(gate := Gate()))
        exchange, request = d.attention(), toy.batch(2)
        dispatch(exchange, 0, request)
        assert gate.reached.acquire(timeout=30)
        ffn.stop()
        gate.open.release()
        exchange.lanes[0].combine(out := torch.empty_like(request[0]))
        torch.testing.assert_close(out, toy.expected(0, *request))


def test_a_device_that_never_finishes_ends_the_rank(each_loop, monkeypatch):
    monkeypatch.setattr(loop, "DEVICE_TIMEOUT_S", 0.2)
    with ThreadPoolExecutor() as pool, Deployment() as d:
        (server := FfnRank(d.config, 0)).identify(toy.IDENTITY)
        d.callback(server.stop)
        serving = pool.submit(server.serve, StandInDevice(server, lambda: 1 / 0), toy.CPU)
        dispatch(d.attention(), 0, toy.batch(2))
        with pytest.raises(AfdError, match="has not finished a batch"):
            serving.result(30)


@pytest.mark.parametrize(("connector", "kind"), [("local", MappedLane), ("network", CopiedLane)])
def test_the_compiled_loop_serves_from_graphs_without_python(monkeypatch, connector, kind):
    monkeypatch.delenv(choice.PLAIN, raising=False)
    for name in ("announce", "take", "answered"):
        monkeypatch.setattr(kind, name, None)
    with Deployment(connector=connector) as d:
        ffn, exchange = queued_ffn(d), d.attention()
        for tokens in (1, 4, 5, 16):
            assert_answers(exchange, tokens, layer=tokens % toy.LAYERS)
        assert ffn.device.launched_from_python == 0
        eventually(lambda: d.status().of("attention")[0]["answer_seconds"] > 0)


def test_the_compiled_link_packs_the_fp8_payload_as_python_does(monkeypatch):
    def answers():
        with Deployment(connector="network", connector_extra_config={"network_fp8": True}) as d:
            _, exchange = queued_ffn(d), d.attention(lanes=2)
            return torch.cat([exchange.compute(1, *toy.batch(n), lane=n % 2) for n in (1, 40, 7)])

    monkeypatch.setenv(choice.PLAIN, "1")
    reference = answers()
    monkeypatch.delenv(choice.PLAIN)
    for name in ("announce", "take", "answered"):
        monkeypatch.setattr(Fp8Lane, name, None)
    assert answers().equal(reference) and reference.any(1).all()


def test_without_a_compiler_the_plain_loop_serves(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(library, "library", library.library.__wrapped__)
    with Deployment() as d:
        ffn = d.ffn()
        assert_answers(d.attention(), 3)
        assert ffn.report()[0]["loop"] == "plain"


def test_a_mistyped_choice_is_refused_before_anything_loads(monkeypatch):
    monkeypatch.setenv(choice.PLAIN, "yes")
    with pytest.raises(ConfigError, match="AFD_PLAIN_LOOP is 'yes'"), Deployment() as d:
        FfnRank(d.config, 0)
