"""Links that join, fail and spread their lanes while other threads are at work."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from afdserve.attention import link
from afdserve.attention.exchange import Exchange
from afdserve.errors import ExchangeError
from tests import toy
from tests.toy import Deployment, assert_answers, eventually


def test_no_shard_is_routed_to_a_slot_before_the_slot_names_it(monkeypatch):
    joining, go_on, link_serving = threading.Event(), threading.Event(), Exchange.link_serving

    def slow_for_the_replica(self, serving):
        if serving.slot == 1:
            joining.set()
            go_on.wait(30)
        link_serving(self, serving)

    monkeypatch.setattr(Exchange, "link_serving", slow_for_the_replica)
    with Deployment(ffn_replicas=2) as d, ThreadPoolExecutor() as pool:
        d.callback(go_on.set)
        first, exchange = d.ffn(0), d.attention()
        replica = d.ffn(1)
        assert joining.wait(30)
        first.stop()
        eventually(lambda: not exchange.links[0].attached)
        waiting = pool.submit(assert_answers, exchange, 3)
        time.sleep(0.3)
        assert replica.report()[0]["requests"] == 0
        go_on.set()
        waiting.result(30)


def test_links_that_are_made_slowly_all_attach(monkeypatch):
    make = link.Link.__init__

    def slowly(*arguments):
        make(*arguments)
        time.sleep(2 * link.HEARTBEAT_S)

    monkeypatch.setattr(link.Link, "__init__", slowly)
    with Deployment(num_ffn_ranks=2, afd_process_group_timeout_s=10) as d:
        d.ffn(0), d.ffn(1)
        assert_answers(d.attention(), 3)


def test_an_unexpected_error_in_a_link_fails_the_exchange_by_name(monkeypatch):
    with Deployment() as d:
        d.ffn()
        exchange = d.attention()
        monkeypatch.setattr(exchange, "heartbeat", lambda: {}["planted"])
        with pytest.raises(ExchangeError, match=r"FFN rank 0 .*KeyError.*planted"):
            eventually(exchange.check, 10)


@pytest.mark.parametrize("connector", ["local", "network", "collective"])
def test_sync_mode_does_not_wait_for_a_lane_that_skipped_its_shard(connector):
    settings = {"connector": connector, "connector_extra_config": {"sync_wait_ms": 10_000}}
    with Deployment(num_ffn_ranks=2, **settings) as d, ThreadPoolExecutor() as pool:
        skipped, _ = d.ffn(0), d.ffn(1)
        skipping, other = d.attention(0), d.attention(1)
        for exchange in (skipping, other):
            assert_answers(exchange, 9, layer=0)
        held = pool.submit(assert_answers, other, 9, layer=1)
        time.sleep(0.3)
        hidden, ids, weights = toy.batch(2)
        ids[:] = toy.EXPERTS - 1
        skipping.compute(1, hidden, ids, weights)
        held.result(60)
        counters = eventually(lambda: (now := skipped.report()[0])["requests"] >= 3 and now)
        assert counters["wait_timeouts"] == 0 and counters["wait_seconds"] < 9


def test_a_half_of_a_split_step_goes_to_one_replica_for_all_ranks_and_whole_steps_spread():
    with Deployment(ffn_replicas=2, **{"async": True}) as d:
        replicas = d.ffn(0), d.ffn(1)
        backwards = [str(endpoint) for endpoint in reversed(d.config.endpoints())]
        exchanges = [d.attention(rank, lanes=2) for rank in range(2)]
        exchanges.append(d.attention(2, lanes=2, ffn_endpoints=backwards))
        eventually(lambda: all(x.attached for e in exchanges for x in e.links))

        def tokens():
            time.sleep(0.1)
            return [replica.report()[0]["tokens"] for replica in replicas]

        for exchange in exchanges:
            for lane, count in enumerate((1, 10)):
                exchange.compute(0, *toy.batch(count), lane=lane, split=True)
        assert sorted(before := tokens()) == [3, 30]
        for exchange in exchanges[:2]:
            assert_answers(exchange, 5)
        assert tokens() == [count + 5 for count in before]
