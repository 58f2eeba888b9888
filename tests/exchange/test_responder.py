"""The simulated FFN ranks of `afd bench attention`."""

import contextlib

import pytest
import torch

from afdserve.bench.responder import SimulatedExchange
from afdserve.config import parse_config
from afdserve.ports import reserve_ports
from tests import toy


@pytest.mark.slow
def test_the_responder_answers_for_every_shard_whichever_are_skipped():
    with reserve_ports(5) as port, contextlib.ExitStack() as stack:
        config = parse_config({"port": port, "num_ffn_ranks": 5})
        exchange = SimulatedExchange(config, toy.IDENTITY, 0, toy.CPU)
        stack.callback(exchange.close)
        exchange.connect()
        stack.callback(exchange._responder.wait)
        stack.callback(exchange._responder.kill)
        for seed, tokens in enumerate([1, 1, 1, 9] * 5):
            answer = exchange.compute(seed % toy.LAYERS, *toy.batch(tokens, seed))
            assert answer.equal(torch.zeros(tokens, toy.HIDDEN))
        assert exchange.placement.shards == 5 and exchange.lanes[0].sent_picks == 60 * toy.TOP_K
