"""The forms in which `network` sends rows: in runs, staged, and as FP8."""

import contextlib
import functools

import numpy as np
import pytest
import torch

from afdserve.backends import backend_of
from afdserve.backends.cpu import host
from afdserve.errors import Refused
from afdserve.exchange.control import handshake
from afdserve.exchange.control.lane_messages import Attached, AttachNetwork, Dispatch
from afdserve.exchange.control.messages import Caller
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.transports.network import fp8
from afdserve.exchange.transports.network.payload import StagedPayload, row_runs
from tests import toy
from tests.toy import Deployment, eventually

FP8 = {"network_fp8": True, "lane_tokens": 40}
NIXL = {"network_backend": "nixl"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def round_trip(rows, chosen=None):
    memory = torch.empty(rows.shape, dtype=torch.bfloat16, device=rows.device)
    packed, result = fp8.PackedRows(memory, *rows.shape), torch.full_like(rows, 7)
    result.cpu()  # Waits for the device, as the packing has a stream of its own.
    packed.pack(rows, chosen)
    packed.unpack(result, chosen)
    return result.cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 50), (fp8.CHUNK_ROWS + 3, 64)])
def test_each_value_keeps_four_significant_bits_whatever_its_row_holds(device, dtype, shape):
    draw = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-3, 4, shape[0])[:, None]
    rows = (torch.randn(shape, generator=draw) * sizes).to(dtype)
    sent = rows.to(device, copy=True)
    error = (round_trip(sent).float() - rows.float()).abs()
    subnormal_step = rows.float().abs().amax(1, keepdim=True) / fp8.LARGEST / 512
    bound = rows.float().abs() * (1 / 16 + torch.finfo(dtype).eps) + subnormal_step
    assert (error <= bound).all() and error.any()
    assert sent.cpu().equal(rows)


@pytest.mark.parametrize("device", DEVICES)
def test_every_fp8_value_and_a_row_of_zeros_arrive_exactly(device):
    values = torch.arange(256, dtype=torch.uint8).view(fp8.E4M3).float().nan_to_num()
    rows = torch.stack([values, values / 1024, values * 0])
    torch.testing.assert_close(round_trip(rows.to(device)), rows, rtol=1e-6, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_only_chosen_rows_travel_and_a_bad_value_stays_in_its_row(device):
    rows = torch.ones(5, 16)
    rows[0, 3], rows[2, 0] = torch.nan, torch.inf
    result = round_trip(rows.to(device), torch.tensor([0, 2, 3]))
    assert not result[[0, 2]].isfinite().any()
    assert result[3].allclose(rows[3]) and (result[[1, 4]] == 7).all()


@pytest.mark.parametrize(
    ("rows", "runs"),
    [
        ([0, 1, 2], [(0, 0, 30)]),
        ([1, 2], [(10, 0, 20)]),
        ([0, 3, 4], [(0, 0, 10), (30, 10, 20)]),
        ([8, 9, 2], [(80, 0, 20), (20, 20, 10)]),
    ],
)
def test_runs_are_packed_at_the_far_end(rows, runs):
    assert row_runs(np.array(rows), 10) == runs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("flags", ["1111", "0101"])
def test_staged_rows_leave_and_return_exactly(device, flags):
    backend, needed = backend_of(torch.empty(0, device=device).device), np.array([*flags]) == "1"
    rows = LaneMemory.allocate(toy.IDENTITY, 6, 1, backend).rows(0, host())
    sent = rows.hidden.normal_().cpu()[:4][needed]
    rows.answer.zero_().cpu()
    payload = StagedPayload(rows, host(), fp8=False)
    ((_, _, size),) = payload.load(np.flatnonzero(needed))
    assert payload.outgoing[:size].view(torch.float32).equal(sent.flatten())
    payload.incoming.view(torch.float32).neg_()
    payload.unload(np.flatnonzero(needed))
    answer = rows.answer.cpu()[:4]
    assert answer[needed].equal(-sent) and not answer[~needed].any()


@pytest.fixture(scope="module", params=["tcp", "nixl"])
def ranks(request):
    settings = {**FP8, "network_backend": request.param}
    with Deployment(connector="network", num_ffn_ranks=3) as d:
        ffn = [d.ffn(rank, connector_extra_config=NIXL) for rank in range(3)]
        yield d, d.attention(lanes=2, connector_extra_config=settings), ffn


def assert_near_answers(exchange, tokens, lane=0):
    request = toy.batch(tokens, seed=tokens)
    exchange.ring()
    answer = exchange.compute(1, *(part.to(exchange.device) for part in request), lane=lane).cpu()
    exchange.check()
    wanted = toy.expected(1, *request)
    errors = (answer - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors.min() > 1e-3 and errors.max() < 0.2 and errors.mean() < 0.08


@pytest.mark.parametrize("tokens", [1, 40, 93])
def test_fp8_answers_are_near_the_exact_ones(ranks, tokens):
    assert_near_answers(ranks[1], tokens, lane=tokens % 2)


@pytest.mark.gpu
def test_fp8_between_a_gpu_and_shards_on_a_gpu_and_a_cpu():
    with Deployment(connector="network", num_ffn_ranks=2, connector_extra_config=FP8) as d:
        d.ffn_process(0, "cuda:0")
        d.ffn(1)
        exchange = d.attention(device=torch.device("cuda", 0))
        for tokens in (1, 40, 93):
            assert_near_answers(exchange, tokens)


def test_a_replacement_answers_an_fp8_request_from_the_untouched_lane(ranks):
    deployment, exchange, ffn = ranks
    request = toy.batch(9)
    before = exchange.compute(0, *request)
    ffn[1].stop()
    eventually(lambda: not exchange.links[1].attached)
    replace = functools.partial(deployment.ffn, 1, connector_extra_config=NIXL)
    assert exchange.compute(0, *request, meanwhile=replace).equal(before)


def test_an_fp8_peer_is_held_to_its_lane(ranks):
    channel, _ = handshake.dial(ranks[0].config.endpoint(0), Caller(5, "h", 1, "s"), toy.IDENTITY)
    with contextlib.closing(channel):
        channel.send(AttachNetwork(1, 16, fp8=True))
        assert channel.expect(Attached, 60).backend == "TCP, FP8 payload"
        channel.send(Dispatch(0, 0, 17, bytes(24 * 17)))
        with pytest.raises(Refused, match="17 tokens are more"):
            channel.receive(30)
