"""Lanes with more FFN ranks on other hosts than a token has picks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from afdserve.attention import link
from afdserve.exchange.lane import layout
from afdserve.ffn.rank import FfnRank
from tests import toy
from tests.toy import Deployment, assert_answers, eventually

ELSEWHERE = "as-if-on-another-host-{}"


def matrices(exchange):
    return exchange.lanes[0].memory.payload.size / layout.row_bytes(toy.IDENTITY) / 40


def extra(**settings):
    return {"connector_extra_config": {"lane_tokens": 40, **settings}}


@pytest.mark.parametrize(
    ("shards", "backend"), [(4, "tcp"), (7, "tcp"), pytest.param(7, "nixl", marks=pytest.mark.slow)]
)
def test_a_lane_has_a_matrix_for_each_pick_however_many_shards_are_far(shards, backend):
    settings = extra(network_backend=backend)
    with Deployment(connector="network", num_ffn_ranks=shards, **settings) as d:
        for rank in range(shards):
            d.ffn(rank)
        exchange = d.attention(lanes=2)
        assert matrices(exchange) == 1 + toy.TOP_K
        for seed, tokens in enumerate((1, 40, 93, 2)):
            assert_answers(exchange, tokens, seed, lane=seed % 2)


@pytest.mark.slow
def test_staged_answers_reach_the_common_matrices():
    with Deployment(connector="network", num_ffn_ranks=5, **extra(network_fp8=True)) as d:
        for rank in range(5):
            d.ffn(rank)
        request = toy.batch(93)
        answer, wanted = d.attention().compute(0, *request), toy.expected(0, *request)
        assert ((answer - wanted).norm(dim=1) < 0.2 * wanted.norm(dim=1)).all()


def test_ranks_on_this_host_keep_their_own_and_one_that_takes_a_far_slot_is_carried():
    with Deployment(num_ffn_ranks=6, **extra()) as d:
        ffn = [d.ffn(rank) for rank in range(6)]
        for rank in (0, 2, 3, 5):
            ffn[rank].listener.local_address = ELSEWHERE.format(rank)
        exchange = d.attention()
        assert matrices(exchange) == 1 + 2 + toy.TOP_K
        assert_answers(exchange, 40)
        ffn[2].stop()
        eventually(lambda: not exchange.links[2].attached)
        d.ffn(2)
        assert_answers(exchange, 40, seed=1)
        assert exchange.links[2].transport == "network"


def test_replicas_that_are_still_loading_count_as_far_only_on_another_host():
    with Deployment(num_ffn_ranks=3, ffn_replicas=2, **extra()) as d:
        for rank in range(6):
            listener = (d.ffn(rank) if rank < 3 else FfnRank(d.config, rank)).listener
            if rank >= 3:
                d.callback(listener.close)
            if rank < 5:
                listener.local_address = ELSEWHERE.format(rank)
        exchange = d.attention(connect=False)
        eventually(lambda: all("loading" in x.problem for x in exchange.links[3:]))
        exchange.connect()
        assert exchange.lanes[0].memory.common == (0, 1, 2, 3, 4)


def test_an_answer_that_a_replica_overtook_passes_before_the_next_request_is_sent(monkeypatch):
    monkeypatch.setattr(link, "REDIAL_S", 0.02)
    computing, release = threading.Event(), threading.Event()
    with Deployment(num_ffn_ranks=4, ffn_replicas=2, **extra()) as d, ThreadPoolExecutor() as pool:
        d.callback(release.set)
        far = [d.ffn(rank) for rank in range(1, 4)]
        far.append(d.ffn(4, before=lambda: (computing.set(), release.wait(30))))
        for rank in far:
            rank.listener.local_address = ELSEWHERE.format(rank.rank)
        exchange = d.attention()
        waiting = pool.submit(assert_answers, exchange, 40)
        assert computing.wait(30)
        d.ffn(0)  # It maps the lane, and takes over from its replica.
        waiting.result(30)

        request = toy.batch(40, seed=1)
        following = pool.submit(exchange.compute, 1, *request)
        with pytest.raises(TimeoutError):
            following.result(0.3)
        release.set()
        torch.testing.assert_close(following.result(30), toy.expected(1, *request))
