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
