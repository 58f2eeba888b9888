"""Tenants that decode and prefill on one scheduler, on a simulated clock and device."""

import random
from collections import deque
from dataclasses import dataclass, field

import pytest

from afdserve.exchange.lane.layout import Rows
from afdserve.exchange.lane.remote import Request
from afdserve.ffn.pieces import Piece
from afdserve.ffn.scheduler import CATCH_UP_BATCHES, DECODING_FOR_S
from tests.ffn.schedulers import BothSchedulers

LAYERS, MAX_TOKENS, PIECE, WAIT = 6, 8192, 1024, 2e-3


def batch_seconds(tokens):
    return 3e-4 + 2e-7 * tokens


@dataclass(eq=False)
class Lane:
    tenant: object
    sizes: range
    attention_s: float = 1e-4
    is_async: bool = False
    number: int = 0
    due: float = 0.0
    leaves_at: float = float("inf")
    layer: int = 0
    request: Request | None = None
    rows: list = field(default_factory=list)
    """Those of its request that have been computed."""
    waits: list = field(default_factory=list)
    """For each answered request: when it was sent, when it was begun, and when answered."""


def simulate(lanes, seed=0, in_flight=1, seconds=0.15):
    """As the loop drives it. Returns each batch with its start and end on the device."""
    scheduler, draw = BothSchedulers(LAYERS, MAX_TOKENS, WAIT, PIECE), random.Random(seed)
    for lane in lanes:
        scheduler.join(lane, lane.tenant, waits=not lane.is_async)
    now, running, ran, present, begun = 0.0, deque(), [], list(lanes), {}
    while now < seconds:
        while running and running[0][2] <= now:
            batch, start, _ = running.popleft()
            for part in batch:
                whole = scheduler.finished(part) if isinstance(part, Piece) else part
                lane = part.lane
                lane.rows += part.rows.hidden
                begun.setdefault(lane, start)
                if whole is not None and lane in present:
                    assert whole is lane.request and lane.rows == list(range(whole.tokens))
                    scheduler.answered(whole, now)
                    lane.waits.append((lane.due, begun.pop(lane), now))
                    lane.request, lane.layer = None, (lane.layer + 1) % LAYERS
                    lane.due = now + lane.attention_s * draw.uniform(0.5, 1.5)
        for lane in list(present):
            if lane.leaves_at <= now:
                scheduler.forget(lane)
                present.remove(lane)
            elif lane.request is None and lane.due <= now:
                tokens, lane.rows = draw.choice(lane.sizes), []
                lane.request = Request(lane, lane.layer, tokens, Rows(*[range(tokens)] * 4))
                scheduler.add(lane.request, now)
        has_room = len(running) < in_flight
        if has_room and (batch := scheduler.next_batch(now, computing=bool(running))):
            assert len({part.layer for part in batch}) == 1
            start = running[-1][2] if running else now
            running.append((batch, start, start + batch_seconds(sum(x.tokens for x in batch))))
            ran.append(running[-1])
            continue
        moments = [running[0][2]] if running else [now + scheduler.patience(now)]
        if has_room:  # An executor with one batch in flight computes on the loop's own thread.
            moments += [lane.due for lane in present if lane.request is None]
        now = min(moments) + 1e-9
    return ran


def crowd(seed):
    """Decoders and prefills of both modes, some of which leave in the middle."""
    draw = random.Random(seed)

    def lanes(name, sizes):
        return [
            Lane(
                (name, draw.randrange(3)), sizes, draw.choice([1e-5, 1e-4, 1e-3]),
                is_async=draw.random() < 0.5, number=draw.randrange(2),
                due=draw.uniform(0, 0.01) if at else 0.0,
                leaves_at=draw.choice([1.0, 1.0, draw.uniform(0, 0.15)]) if at else 1.0,
            )
            for at in range(draw.randint(1, 6))
        ]  # fmt: skip

    return lanes("decode", range(1, 65)), lanes("prefill", range(PIECE // 3, 4097))


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("seed", range(25))
def test_a_decoder_waits_for_one_piece_at_most_and_nobody_starves(seed, in_flight):
    decoders, prefills = crowd(seed)
    ran = simulate(decoders + prefills, seed, in_flight)
    long = [batch for batch in ran if any(part.lane in prefills for part in batch[0])]
    assert all(sum(part.tokens for part in batch) <= PIECE for batch, *_ in long)
    for lane in decoders:
        for sent, begun, _ in lane.waits:
            assert sum(start <= begun and end > sent + 1e-8 for _, start, end in long) <= 1

    # Between two pieces each decoder is served, after a hold at the worst.
    decoding = (len(decoders) + CATCH_UP_BATCHES + in_flight) * batch_seconds(64 * len(decoders))
    turn = batch_seconds(PIECE) + WAIT + decoding
    for lane in decoders + prefills:
        turns = 2 if lane in decoders else len(prefills) * 4096 // PIECE + 1
        unanswered = [(lane.due, 0, min(lane.leaves_at, 0.15))]
        assert all(end - sent <= turns * turn for sent, _, end in lane.waits + unanswered)
    assert decoders[0].waits and prefills[0].waits


def whole_requests(ran):
    return not any(isinstance(part, Piece) for batch, *_ in ran for part in batch)


def flood(tenant="flood", **more):
    return Lane(tenant, range(4096, 4097), **more)


def test_a_prefill_is_not_cut_for_its_own_tenant_an_idle_one_or_another_prefill():
    own, idle = Lane("flood", range(1, 9)), Lane("idle", range(1, 9), due=9.0)
    assert whole_requests(simulate([flood(), own, idle]))
    assert whole_requests(simulate([flood(), flood("other")]))


def test_a_prefill_is_whole_again_once_the_decoder_has_been_quiet():
    once = Lane("decode", range(1, 9), attention_s=99.0)
    ran = simulate([flood(attention_s=0.01), once], seconds=DECODING_FOR_S + 0.1)
    assert not whole_requests(ran)
    assert whole_requests([batch for batch in ran if batch[1] > DECODING_FOR_S + 0.01])


def test_pieces_are_equal_and_short_prefills_of_one_layer_share_one():
    decoder, short = Lane("decode", range(1, 2)), range(PIECE // 2, PIECE // 2 + 1)
    ran = simulate([decoder, Lane("a", range(PIECE + 2, PIECE + 3))], seconds=0.01)
    assert {part.tokens for batch, *_ in ran for part in batch} == {1, PIECE // 2 + 1}
    ran = simulate([Lane("decode", range(1, 2)), Lane("a", short), Lane("a", short)])
    assert [part.tokens for part in ran[0][0]] == [PIECE // 2] * 2


@pytest.mark.parametrize("seed", range(3))
def test_sync_decoders_still_merge_beside_a_flood(seed):
    draw = random.Random(seed)
    decoders = [Lane(at, range(8, 9), due=draw.uniform(0, 0.01)) for at in range(6)]
    ran = simulate([*decoders, flood()], seed, in_flight=2)
    sizes = [len(batch) for batch, start, _ in ran if start > 0.1 and batch[0].lane in decoders]
    assert set(sizes) == {6}
