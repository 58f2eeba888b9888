"""Tenants of real ranks: their pieces, their modes and their names."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from afdserve.ffn import scheduler, tenants
from tests import toy
from tests.toy import CPU, Deployment, assert_answers, eventually

PIECES = {"connector_extra_config": {"piece_tokens": 16}}


@pytest.fixture(autouse=True)
def decoders_stay_active(monkeypatch, each_loop):
    monkeypatch.setattr(scheduler, "DECODING_FOR_S", 600)


def assert_cut_only_beside_a_decoder(d, device=CPU):
    def batches():
        return d.status().of("ffn")[0]["batches"]

    prefill, decode = (d.attention(device=device, tenant="same name") for _ in range(2))
    assert_answers(prefill, 70)
    assert_answers(decode, 2)
    eventually(lambda: batches() == 2)
    for seed in range(2):
        assert_answers(prefill, 70, seed, layer=1)
    eventually(lambda: batches() == 2 + 2 * 5)
    assert_answers(prefill, 3)


@pytest.mark.parametrize("connector", ["local", "network", "collective"])
def test_a_prefill_in_pieces_gets_the_same_answer(connector):
    with Deployment(connector=connector, **PIECES) as d:
        d.ffn()
        assert_cut_only_beside_a_decoder(d)


def test_the_cpu_kernel_computes_pieces_in_place():
    with Deployment(**PIECES) as d:
        d.sharing_ffn()
        assert_cut_only_beside_a_decoder(d)


@pytest.mark.gpu
@pytest.mark.parametrize("connector", ["local", "network"])
def test_pieces_on_a_gpu(connector):
    with Deployment(connector=connector, **PIECES) as d:
        d.ffn_process(device="cuda:0")
        assert_cut_only_beside_a_decoder(d, torch.device("cuda:0"))


def test_a_decoder_is_answered_after_the_piece_that_was_running():
    began, go_on = threading.Semaphore(0), threading.Semaphore(1)
    with ThreadPoolExecutor() as pool, Deployment(**PIECES) as d:
        d.ffn(before=lambda: (began.release(), go_on.acquire(timeout=30)))
        prefill, decode = d.attention(), d.attention()
        assert_answers(decode, 2)
        long = pool.submit(assert_answers, prefill, 64)
        assert began.acquire(timeout=30) and began.acquire(timeout=30)
        short = pool.submit(assert_answers, decode, 2, layer=1)
        eventually(lambda: decode.lanes[0].memory.unanswered(0, 0))
        go_on.release(2)
        short.result(20)
        assert not long.done()
        go_on.release(3)
        long.result(20)


def test_one_pool_serves_sync_and_async_tenants():
    with Deployment(connector_extra_config={"sync_wait_ms": 10_000}) as d:
        ffn, hasty = d.ffn(), d.attention(**{"async": True})
        patient = d.attention()
        for exchange, layer in [(patient, 0), (hasty, 2), (hasty, 0), (patient, 1), (patient, 2)]:
            assert_answers(exchange, 2, layer=layer)
        assert ffn.report()[0]["waits"] == 0
        assert [x.links[0].welcome.mode for x in (hasty, patient)] == ["async", "sync"]


def test_each_tenant_has_its_tokens_and_time_and_keeps_them_after_leaving():
    with Deployment() as d:
        ffn, exchanges = d.ffn(), [d.attention(tenant=name) for name in "aab"]
        for exchange, tokens in zip(exchanges, (1, 2, 7), strict=True):
            exchange.compute(0, *toy.batch(tokens))
        exchanges[2].close()
        own = eventually(lambda: (now := ffn.report()[0])["lanes"] == 2 and now)
    figures = {name: (x["lanes"], x["requests"], x["tokens"]) for name, x in own["tenants"].items()}
    assert figures == {"a": (2, 2, 3), "b": (0, 1, 7)}
    for field in ("compute_seconds", "answer_seconds"):
        assert sum(x[field] for x in own["tenants"].values()) == pytest.approx(own[field])


def test_only_so_many_names_are_kept_and_never_at_the_cost_of_one_that_is_attached():
    known = tenants.Tenants()
    known.attach("steady")
    for name in map(str, range(2 * tenants.MAX_TENANTS)):
        known.attach(name)
        known.detach(name)
    newest = range(tenants.MAX_TENANTS + 1, 2 * tenants.MAX_TENANTS)
    assert set(known.report()) == {"steady", *map(str, newest)}
