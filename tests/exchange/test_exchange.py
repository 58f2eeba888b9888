"""Real lanes and FFN ranks over each transport, with a toy model."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch

from afdserve.attention import link
from afdserve.errors import ExchangeError, Refused
from afdserve.exchange.control import handshake
from afdserve.ffn import rank as ffn_rank
from tests import toy
from tests.toy import Deployment, assert_answers, eventually

TRANSPORTS = ("local", "network", "collective")


@pytest.fixture(scope="module", params=[*TRANSPORTS, "network nixl"])
def ranks(request):
    """Two attention ranks with two lanes each, and three shards of seven experts."""
    connector, _, backend = request.param.partition(" ")
    extra = {"lane_tokens": 40, "sync_wait_ms": 1, "network_backend": backend or "auto"}
    with Deployment(connector=connector, num_ffn_ranks=3, connector_extra_config=extra) as d:
        ffn = [d.ffn(rank) for rank in range(3)]
        attention = [d.attention(rank, lanes=2, connect=False) for rank in range(2)]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda exchange: exchange.connect(), attention))
        yield d, attention, ffn


def test_ranks_that_send_1_and_37_tokens_each_get_their_own_rows(ranks):
    def work(rank, tokens):
        for step in range(12):
            assert_answers(ranks[1][rank], tokens, seed=100 * rank + step, layer=step % toy.LAYERS)

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, (0, 1), (1, 37)))


def test_status_names_the_transport(ranks):
    deployment = ranks[0]
    wanted = [[deployment.config.connector]] * 2
    eventually(lambda: [e["transports"] for e in deployment.status().of("attention")] == wanted)
    assert [entry["shard"] for entry in deployment.status().of("ffn")] == [0, 1, 2]


@pytest.mark.parametrize("tokens", [40, 41, 133])
def test_a_batch_larger_than_the_lane_goes_in_pieces(ranks, tokens):
    assert_answers(ranks[1][0], tokens, seed=tokens)


def test_a_shard_with_no_token_adds_zeros_whatever_its_slot_held(ranks):
    exchange = ranks[1][0]
    assert_answers(exchange, 5)
    hidden, ids, weights = toy.batch(5, seed=1)
    ids[:] = torch.tensor([4, 5, 6])
    answer = exchange.compute(0, hidden, ids, weights)
    torch.testing.assert_close(answer, toy.expected(0, hidden, ids, weights))


def test_rows_of_nan_or_stale_ids_leave_real_rows_alone(ranks):
    hidden, ids, weights = toy.batch(6)
    wanted = toy.expected(1, hidden[:3], ids[:3], weights[:3])
    hidden[3], weights[4], ids[5] = torch.nan, torch.nan, torch.tensor([-1, 7, 2**30])
    answer = ranks[1][0].compute(1, hidden, ids, weights)
    torch.testing.assert_close(answer[:3], wanted)
    assert not answer[5].any()


@pytest.mark.parametrize("tokens", [1, 2, 9])
def test_tensor_parallel_shares_sum_to_the_whole_once(ranks, tokens):
    request, calls = toy.batch(tokens), []
    shares = [
        ranks[1][rank].compute(
            2,
            *request,
            rows=range(tokens * rank // 2, tokens * (rank + 1) // 2),
            meanwhile=lambda: calls.append(1),
        )
        for rank in range(2)
    ]
    torch.testing.assert_close(sum(shares), toy.expected(2, *request))
    assert len(calls) == 2


def test_two_lanes_carry_requests_at_once(ranks):
    exchange, request = ranks[1][1], toy.batch(8, seed=5)
    answer = exchange.compute(
        0, *request, meanwhile=lambda: assert_answers(exchange, 3, seed=6, layer=1, lane=1)
    )
    torch.testing.assert_close(answer, toy.expected(0, *request))


def test_only_the_rows_that_a_shard_needs_are_sent(ranks):
    deployment, (exchange, _), ffn = ranks
    hidden, ids, weights = toy.batch(10)
    ids[:] = torch.tensor([4, 5, 6])
    ids[[2, 3, 7], 0] = 0
    before = [rank.report()[0]["tokens"] for rank in ffn]
    answer = exchange.compute(0, hidden, ids, weights)
    torch.testing.assert_close(answer, toy.expected(0, hidden, ids, weights))
    wanted = [10, 0, 10] if deployment.config.connector == "local" else [3, 0, 10]
    eventually(
        lambda: [r.report()[0]["tokens"] - b for r, b in zip(ffn, before, strict=True)] == wanted
    )


def test_no_kernel_runs_for_a_shard_with_no_token():
    calls = []
    with Deployment(num_ffn_ranks=2) as d:
        d.ffn(0, before=lambda: calls.append(0))
        d.ffn(1, before=lambda: calls.append(1))
        hidden, ids, weights = toy.batch(4)
        ids[:] = torch.tensor([3, 4, 5])
        d.attention().compute(0, hidden, ids, weights)
    assert calls == [1]


def test_auto_mixes_local_and_network_in_one_lane():
    with Deployment(num_ffn_ranks=2) as d:
        d.ffn(0)
        d.ffn(1).listener.local_address = "as-if-on-another-host"
        exchange = d.attention()
        assert [link.transport for link in exchange.links] == ["local", "network"]
        assert_answers(exchange, 20)
        with pytest.raises(Refused, match="local connector needs the same host"):
            d.attention(1, connector="local")


def test_attention_may_start_first_and_learns_the_number_of_shards():
    with Deployment() as d, ThreadPoolExecutor() as pool:
        exchange = d.attention(connect=False)
        connected = pool.submit(exchange.connect)
        eventually(lambda: "refused" in exchange.links[0].problem)
        for rank in range(3):
            d.ffn(rank, num_ffn_ranks=3)
        connected.result(30)
        assert_answers(exchange, 9)


def test_each_ffn_rank_binds_its_own_endpoint_and_tells_its_shard():
    port = toy.free_ports()
    endpoints = [f"127.0.0.2:{port}", f"127.0.0.3:{port}"]
    with Deployment(num_ffn_ranks=2, ffn_endpoints=endpoints) as d:
        assert [str(d.ffn(rank).listener.endpoint) for rank in range(2)] == endpoints
        assert_answers(d.attention(ffn_endpoints=endpoints[::-1]), 11)
        with pytest.raises(Refused, match="holds shard 1 of 2"):
            d.attention(ffn_endpoints=endpoints[:1], num_ffn_ranks=None)


def test_a_slow_side_is_waited_for_by_name():
    with Deployment(afd_process_group_timeout_s=1) as d:
        d.callback(ffn_rank.FfnRank(d.config, 0).listener.close)
        assert d.status().of("ffn")[0]["state"] == "starting"
        with pytest.raises(ExchangeError, match=r"FFN rank 0 at .*loading its weights"):
            d.attention()


@pytest.mark.parametrize(
    ("field", "value"),
    [("checkpoint", "other"), ("dtype", "bfloat16"), ("experts", 8), ("layers", ("a", "b"))],
)
def test_sides_that_disagree_refuse_each_other_by_field(field, value):
    with Deployment() as d:
        d.ffn()
        with pytest.raises(Refused, match=f"{field} differs"):
            d.attention(identity=msgspec.structs.replace(toy.IDENTITY, **{field: value}))


def test_another_protocol_version_is_refused(monkeypatch):
    with Deployment() as d:
        d.ffn_process()
        eventually(lambda: not d.status().unserved_shards)
        monkeypatch.setattr(handshake, "PROTOCOL_VERSION", 0)
        with pytest.raises(Refused, match="protocol version differs"):
            d.attention()


def test_another_number_of_shards_is_refused():
    with Deployment(num_ffn_ranks=2) as d:
        d.ffn(0)
        with pytest.raises(Refused, match="num_ffn_ranks differs"):
            d.attention(num_ffn_ranks=1)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_requests_of_several_ranks_merge_into_one_call(transport):
    with Deployment(connector=transport, connector_extra_config={"sync_wait_ms": 5000}) as d:
        ffn = d.ffn()
        exchanges = [d.attention(rank) for rank in range(2)]
        for exchange in exchanges:
            assert_answers(exchange, 1)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda exchange: assert_answers(exchange, 4, layer=1), exchanges))
        eventually(lambda: ffn.report()[0]["requests"] == 4)
        assert ffn.report()[0]["batches"] == 3


@pytest.mark.parametrize("is_async", [False, True])
def test_sync_waits_for_a_held_back_lane_up_to_its_bound_and_async_never_does(is_async):
    settings = {"async": is_async, "connector_extra_config": {"sync_wait_ms": 500}}
    with Deployment(**settings) as d:
        ffn = d.ffn()
        held_back, busy = d.attention(0), d.attention(1)
        assert_answers(held_back, 2, layer=0)
        assert_answers(busy, 2, layer=1)
        counters = ffn.report()[0]
    waits = 0 if is_async else 1
    assert (counters["waits"], counters["wait_timeouts"]) == (waits, waits)
    assert (counters["wait_seconds"] > 0.4) == (not is_async)


def test_an_idle_rank_holds_nobody_up():
    with Deployment() as d:
        ffn = d.ffn()
        d.attention(0)
        busy = d.attention(1)
        for step in range(9):
            assert_answers(busy, 3, layer=step % toy.LAYERS)
        assert ffn.report()[0]["waits"] == 0


def test_a_departed_rank_leaves_no_descriptor_or_mapping_behind():
    def usage(pid):
        with open(f"/proc/{pid}/maps") as maps:
            return len(os.listdir(f"/proc/{pid}/fd")), maps.read().count("afd-lane")

    with Deployment() as d:
        pid = d.ffn_process().process.pid
        assert_answers(d.attention(), 3)
        before = usage(pid)
        for rank in range(1, 6):
            guest = d.attention(rank)
            assert_answers(guest, 3)
            guest.close()
        eventually(lambda: all(now <= was for now, was in zip(usage(pid), before, strict=True)))


@pytest.mark.parametrize(
    ("limit", "complaint"),
    [({"max_lanes": 2}, "limit of 2 lanes"), ({"max_lane_mib": 4}, "limit of 4 MiB")],
)
def test_a_lane_beyond_a_limit_is_refused_by_name(limit, complaint):
    with Deployment(connector_extra_config=limit) as d:
        d.ffn()
        served = d.attention(lanes=2)
        with pytest.raises(Refused, match=complaint):
            d.attention(1)
        assert_answers(served, 3)


def test_closing_releases_a_waiting_request():
    with Deployment() as d, ThreadPoolExecutor() as pool:
        computing, release = threading.Event(), threading.Event()
        d.ffn(before=lambda: (computing.set(), release.wait(30)))
        exchange = d.attention()
        waiting = pool.submit(assert_answers, exchange, 2)
        assert computing.wait(30)
        exchange.close()
        with pytest.raises(ExchangeError, match="shutting down"):
            waiting.result(30)
        release.set()


def test_collective_ranks_that_reach_the_shards_in_opposite_orders_still_meet(monkeypatch):
    offer = link.Link.offer

    def late_for_the_other_shard(self, message):
        time.sleep(0.5 * (self.slot != self._caller.rank))
        return offer(self, message)

    monkeypatch.setattr(link.Link, "offer", late_for_the_other_shard)
    with Deployment(connector="collective", num_ffn_ranks=2) as d, ThreadPoolExecutor() as pool:
        for rank in range(2):
            d.ffn(rank)
        for exchange in pool.map(d.attention, range(2), timeout=60):
            assert_answers(exchange, 5)
