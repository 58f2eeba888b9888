"""Rows that dispatch quantises: when the ranks agree on them, and how each transport carries them.

A stand-in takes the kernel's place here. `interpreted_kernels.py` and the GPU's tests run that.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from afdserve.attention import shards
from afdserve.backends.cpu import CpuBackend
from afdserve.errors import ProtocolError
from afdserve.exchange.control import messages
from afdserve.exchange.control.lane_messages import AttachNetwork
from afdserve.exchange.lane import fp8_rows
from afdserve.exchange.lane.host import HostLane
from afdserve.exchange.transports.local import attention_end
from afdserve.ffn.executor import EagerExecutor
from afdserve.ffn.rank import FfnRank
from afdserve.placement import shard_experts
from tests import toy
from tests.toy import Deployment, assert_answers, eventually

E4M3 = torch.float8_e4m3fn


def quantise(hidden, out, backend):
    """The toy's rows are shorter than a block, so they have no scale."""
    out[: len(hidden)] = hidden.to(E4M3).view(torch.uint8)


class QuantisingLane(HostLane):
    def dispatch(self, layer, batch, rows):
        if self.memory.fp8_rows:
            self._hidden = self.memory.rows(0, self.context.backend).hidden
            batch = batch._replace(hidden=batch.hidden.to(E4M3).view(torch.uint8))
        super().dispatch(layer, batch, rows)


class Fp8Deployment(Deployment):
    def fp8_ffn(self, rank=0):
        """Its experts quantise the rows that come exact, and it notes the dtypes that came."""
        server = FfnRank(self.config, rank)
        server.identify(toy.IDENTITY)
        server.dtypes, held = set(), shard_experts(server.shard, server.shards, toy.EXPERTS)

        def layer(hidden, *routing):
            server.dtypes.add(hidden.dtype)
            narrow = hidden.view(E4M3) if hidden.dtype == torch.uint8 else hidden.to(E4M3)
            return toy.dense_layer(toy.weights(0, held))(narrow.float(), *routing)

        executor = EagerExecutor([layer] * toy.LAYERS, held, toy.CPU)
        executor.takes_fp8_rows = True
        return self._serve(server, executor)


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(CpuBackend, "quantises_rows", True)
    monkeypatch.setattr(attention_end, "HostLane", QuantisingLane)
    monkeypatch.setattr(fp8_rows, "quantise_rows", quantise)


def is_quantised(exchange):
    return exchange.lanes[0].context.fp8_rows


@pytest.mark.parametrize(
    "way", ["local", "network", "collective", pytest.param("network nixl", marks=pytest.mark.slow)]
)
def test_quantised_rows_give_the_same_answers_beside_a_tenant_with_exact_ones(way, monkeypatch):
    connector, _, backend = way.partition(" ")
    extra = {"lane_tokens": 40, "network_backend": backend or "auto"}
    with Fp8Deployment(connector=connector, num_ffn_ranks=4, connector_extra_config=extra) as d:
        ranks = [d.fp8_ffn(rank) for rank in range(4)]
        quantising = d.attention(0, **{"async": True})
        monkeypatch.setattr(CpuBackend, "quantises_rows", False)
        exact = d.attention(1, **{"async": True})
        requests = [toy.batch(tokens, tokens) for tokens in (1, 40, 93)]
        answers = [quantising.compute(0, *request) for request in requests]
        assert all(rank.dtypes == {torch.uint8} for rank in ranks)
        for (hidden, *routing), answer in zip(requests, answers, strict=True):
            assert answer.equal(exact.compute(0, hidden, *routing))
            torch.testing.assert_close(answer, toy.expected(0, hidden.to(E4M3).float(), *routing))


def test_one_rank_that_would_not_quantise_keeps_all_rows_exact_even_if_it_is_ready_last():
    with Fp8Deployment(ffn_replicas=2) as d, ThreadPoolExecutor() as pool:
        d.fp8_ffn(0)
        exchange = d.attention(connect=False)
        connected = pool.submit(exchange.connect)
        eventually(lambda: exchange.links[0].welcome)
        d.ffn(1)
        connected.result(30)
        assert not is_quantised(exchange)


def test_so_does_a_replica_that_stays_away_and_so_do_two_settings(monkeypatch):
    monkeypatch.setattr(shards, "REPLICAS_S", 3.5)
    with Fp8Deployment(connector="local") as d:
        d.fp8_ffn(0)
        assert is_quantised(d.attention(0))
        assert not is_quantised(d.attention(1, ffn_replicas=2, afd_process_group_timeout_s=3))
        assert not is_quantised(d.attention(2, connector_extra_config={"network_fp8": True}))
        assert not is_quantised(d.attention(3, connector_extra_config={"fp8_rows": False}))


@pytest.mark.parametrize("connector", ["local", "network"])
def test_a_replacement_that_would_misread_the_rows_refuses_them(connector):
    with Fp8Deployment(connector=connector) as d:
        first, exchange = d.fp8_ffn(), d.attention()
        first.stop()
        eventually(lambda: not exchange.links[0].attached)
        replacement = d.ffn()
        eventually(lambda: "sends its rows in FP8" in exchange.links[0].problem)
        assert replacement.report()[0]["lanes"] == 0
        assert_answers(d.attention(1), 5)


def test_a_peer_cannot_ask_for_both_kinds_of_fp8():
    offer = AttachNetwork(1, 4, fp8=True)
    offer.fp8_rows = True
    with pytest.raises(ProtocolError, match="quantised twice"):
        messages.decode(messages.encode(offer))
