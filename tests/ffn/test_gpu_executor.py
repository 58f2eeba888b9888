"""Batches that run side by side on a GPU get the answers that each would get alone."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from afdserve.backends import backend_of
from afdserve.backends.cuda import HOPPER
from afdserve.backends.memory import HostRegion
from afdserve.exchange.lane.layout import Rows
from afdserve.exchange.lane.remote import Request
from afdserve.experts.cuda.fused import FusedExperts
from afdserve.experts.reference import ExpertWeights
from afdserve.ffn.warm_up import ready_executor
from tests import toy
from tests.exchange import fp8_rank

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
LANE = SimpleNamespace(context=SimpleNamespace(shard=0))
HIDDEN, WIDTH = 512, 256


def wide_bank():
    draw = torch.Generator().manual_seed(0)
    shapes = (toy.EXPERTS, 2 * WIDTH, HIDDEN), (toy.EXPERTS, HIDDEN, WIDTH)
    matrices = ((torch.randn(x, generator=draw) / 16).to(GPU, torch.bfloat16) for x in shapes)
    return FusedExperts(ExpertWeights(*matrices), toy.EXPERTS)


def request(tokens, size, on_host):
    hidden = torch.randn(tokens, size, generator=torch.Generator().manual_seed(tokens))
    if on_host:
        memory = backend_of(GPU).view(HostRegion(4 * hidden.numel())).view(torch.bfloat16)
    else:
        memory = torch.empty(2 * hidden.numel(), dtype=torch.bfloat16, device=GPU)
    rows, answer = memory[: 2 * hidden.numel()].view(2, tokens, size)
    routing = toy.batch(tokens, 0, GPU)[1:]
    return Request(LANE, 0, tokens, Rows(rows.copy_(hidden), *routing, answer))


def run(executor, requests):
    for each in requests:
        each.rows.answer.fill_(torch.nan)
    torch.cuda.synchronize()
    waiting, finished = list(requests), []

    def advance():
        while waiting and executor.has_room:
            executor.start([waiting.pop(0)])
        finished.extend(executor.finished())
        return len(finished) == len(requests)

    assert any(advance() for _ in range(10**7)) and finished == requests
    return [each.rows.answer.clone() for each in requests]


def test_torch_gives_nobody_else_an_executors_stream():
    own = backend_of(GPU).own_stream().cuda_stream
    assert own not in {torch.cuda.Stream().cuda_stream for _ in range(100)}


@pytest.mark.parametrize("kind", ["bf16", "fp8", "one stream"])
def test_batches_in_flight_leave_each_other_alone(kind):
    if backend_of(GPU).capability != HOPPER:
        pytest.skip("other GPUs use vLLM's kernels")
    bank, size = (fp8_rank.bank(GPU), fp8_rank.HIDDEN) if kind == "fp8" else (wide_bank(), HIDDEN)
    bank.keeps_to_its_batch = kind != "one stream"
    identity = SimpleNamespace(hidden_size=size, top_k=toy.TOP_K, dtype="bfloat16")
    executor = ready_executor([bank], range(toy.EXPERTS), identity, GPU)
    sizes = itertools.product((1, 9, 70, 250, 1500, 5000), [size], (False, True))
    requests, draw = list(itertools.starmap(request, sizes)), random.Random(0)
    alone = {each: run(executor, [each])[0] for each in requests}
    for each, answer in alone.items():
        torch.testing.assert_close(answer, bank(*each.rows[:3]), atol=0.05, rtol=0.05)
    for _ in range(20):
        draw.shuffle(requests)
        for each, answer in zip(requests, run(executor, requests), strict=True):
            assert answer.equal(alone[each])
    picks = toy.TOP_K * sum(each.tokens for each in requests)
    assert sum(executor.expert_load().values()) == 21 * picks
