"""The batching policy of both loops, on a simulated clock."""

import heapq
import random

import pytest

from afdserve.exchange.lane.layout import Rows
from afdserve.exchange.lane.remote import Request
from afdserve.experts import MAX_BATCH_REQUESTS
from afdserve.ffn.pieces import Piece
from afdserve.ffn.scheduler import ACTIVE_FOR_WAITS, CATCH_UP_BATCHES, DECODING_FOR_S
from tests.ffn.schedulers import BothSchedulers

LAYERS, WAIT = 12, 2.0


class Lane:
    def __init__(self, number=0, is_async=False):
        self.number, self.is_async = number, is_async


def scheduler_of(wait, *lanes):
    scheduler = BothSchedulers(LAYERS, 100, wait, 100)
    for lane in lanes:
        scheduler.join(lane, "one tenant", waits=wait > 0 and not lane.is_async)
    return scheduler


def dispatch(scheduler, lane, layer, now=0.0, tokens=1):
    request = Request(lane, layer, tokens, None)
    scheduler.add(request, now)
    return request


def after_layer_0(wait, *lanes):
    scheduler = scheduler_of(wait, *lanes)
    for lane in lanes:
        dispatch(scheduler, lane, 0)
    while batch := scheduler.next_batch(0.0):
        for request in batch:
            scheduler.answered(request, 0.0)
    return scheduler


def test_sync_holds_a_layer_until_the_other_lane_arrives():
    a, b = Lane(), Lane()
    scheduler = after_layer_0(WAIT, a, b)
    first = dispatch(scheduler, a, 1, 0.5)
    assert scheduler.next_batch(0.5) == [] and scheduler.patience(0.5) == WAIT
    second = dispatch(scheduler, b, 1, 1.5)
    assert scheduler.next_batch(1.5) == [first, second]
    counters = scheduler.counters
    assert (counters.waits, counters.wait_timeouts, counters.wait_seconds) == (1, 0, 1.0)


def test_sync_gives_up_at_its_bound_and_soon_stops_waiting_at_all():
    a, b = Lane(), Lane()
    scheduler = after_layer_0(WAIT, a, b)
    request = dispatch(scheduler, a, 1)
    assert scheduler.next_batch(WAIT - 0.01) == []
    assert scheduler.next_batch(WAIT) == [request] and scheduler.counters.wait_timeouts == 1
    later = ACTIVE_FOR_WAITS * WAIT
    assert [dispatch(scheduler, a, 2, later)] == scheduler.next_batch(later)


def test_a_lane_waits_for_neither_the_other_micro_batch_nor_a_departed_rank():
    a, other_half, departed = Lane(0), Lane(1), Lane(0)
    scheduler = after_layer_0(WAIT, a, other_half, departed)
    scheduler.forget(departed)
    assert [dispatch(scheduler, a, 1)] == scheduler.next_batch(0.0)


def test_async_serves_the_oldest_layer_and_merges_what_is_ready():
    a, b, c = Lane(), Lane(), Lane(1)
    scheduler = after_layer_0(0.0, a, b, c)
    late, early, merged = (
        dispatch(scheduler, a, 7),
        dispatch(scheduler, b, 1),
        dispatch(scheduler, c, 7),
    )
    assert [scheduler.next_batch(0.0) for _ in range(3)] == [[late, merged], [early], []]
    assert scheduler.counters.waits == 0


def test_an_async_tenant_neither_waits_nor_is_waited_for_among_sync_ones():
    a, b, hasty = Lane(), Lane(), Lane(is_async=True)
    scheduler = after_layer_0(WAIT, a, b, hasty)
    first = dispatch(scheduler, a, 1)
    assert scheduler.next_batch(0.0) == []
    assert [first, dispatch(scheduler, b, 1)] == scheduler.next_batch(0.0)
    assert [dispatch(scheduler, hasty, 5)] == scheduler.next_batch(0.0)


def test_a_batch_stays_within_the_token_limit():
    sizes = {Lane(): tokens for tokens in (60, 40, 30)}
    scheduler = scheduler_of(WAIT, *sizes)
    requests = [dispatch(scheduler, lane, 0, tokens=tokens) for lane, tokens in sizes.items()]
    assert [scheduler.next_batch(0.0) for _ in range(2)] == [requests[:2], requests[2:]]


def simulate(wait, attention_times, seed, halves=1):
    """Senders start at random moments. Returns the batch sizes, and the longest wait."""
    lanes = [Lane(index % halves) for index in range(len(attention_times))]
    scheduler, draw, compute = scheduler_of(wait, *lanes), random.Random(seed), 0.4
    arrivals = [(draw.uniform(0, LAYERS), index, 0) for index in range(len(lanes))]
    heapq.heapify(arrivals)
    now, sizes, dispatched, longest = 0.0, [], {}, 0.0
    while len(sizes) < 1500:
        while arrivals and arrivals[0][0] <= now:
            at, index, layer = heapq.heappop(arrivals)
            dispatched[dispatch(scheduler, lanes[index], layer, now)] = at
        batch = scheduler.next_batch(now)
        if not batch:
            now = min(now + scheduler.patience(now), arrivals[0][0] if arrivals else 1e9) + 1e-9
            continue
        sizes.append(len(batch))
        longest = max(longest, *(now - dispatched.pop(request) for request in batch))
        now += compute
        for request in batch:
            scheduler.answered(request, now)
            index, layer = lanes.index(request.lane), (request.layer + 1) % LAYERS
            gap = attention_times[index] * draw.uniform(0.8, 1.2) + (layer == 0)
            heapq.heappush(arrivals, (now + gap, index, layer))
    return sizes, max([longest, *(now - at for at in dispatched.values())])


@pytest.mark.parametrize("seed", range(5))
def test_sync_draws_senders_with_random_offsets_into_one_batch(seed):
    sizes, longest = simulate(WAIT, [0.1] * 8, seed)
    assert set(sizes[300:]) == {8}
    assert longest <= WAIT + 8 * 0.4


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("wait", [WAIT, 0.8])
def test_senders_merge_though_the_queue_is_longer_than_the_bound(seed, wait):
    sizes, longest = simulate(wait, [0.1] * 32, seed, halves=2)
    assert sum(sizes[700:]) / len(sizes[700:]) >= 14
    assert longest <= wait + (32 + CATCH_UP_BATCHES) * 0.4


@pytest.mark.parametrize("seed", range(5))
def test_async_starves_no_lane(seed):
    _, longest = simulate(0.0, [0.0, 0.0, 0.01, 0.3, 5.0], seed)
    assert longest <= 5 * 0.4


@pytest.mark.parametrize("seed", range(24))
def test_the_two_schedulers_agree_whatever_the_lanes_do(seed):
    """Lanes join, skip, jump between layers and leave, and may be more than a batch holds."""
    draw, layers = random.Random(seed), 1 + seed % 3
    crowd = 4 * MAX_BATCH_REQUESTS if seed % 4 == 0 else draw.randint(2, 12)
    piece, wait = draw.choice([8, 100, 1000]), draw.choice([0.0, 0.01, 0.01, 0.3])
    scheduler = BothSchedulers(layers, draw.choice([piece, 8 * piece]), wait, piece)
    present, free, running, now, served = [], [], [], 0.0, 0
    for _ in range(150):
        now += draw.choice([0, 0, wait / 8, wait, draw.random() ** 8 * 2 * DECODING_FOR_S])
        if present and draw.random() < 0.2:
            scheduler.forget(present.pop(draw.randrange(len(present))))
        while len(present) < crowd:
            present.append(lane := Lane(draw.randrange(2)))
            scheduler.join(lane, draw.randrange(3), waits=wait > 0 and draw.random() < 0.8)
            free.append(lane)
        draw.shuffle(free)
        for lane in {x: None for x in free[: draw.randint(0, len(free))] if x in present}:
            tokens = draw.choice(
                [0, 1, 1, 1, 1, 1, 3, draw.randint(1, 6 * piece) if seed % 8 else 1]
            )
            request = Request(lane, draw.randrange(layers), tokens, Rows(*[range(tokens)] * 4))
            (scheduler.add if tokens else scheduler.answered)(request, now)
            if tokens:
                free.remove(lane)
        if len(running) < 2 and (batch := scheduler.next_batch(now, computing=bool(running))):
            running.append(batch)
        scheduler.patience(now)
        for part in running.pop(0) if running and draw.random() < 0.7 else ():
            whole = scheduler.finished(part) if isinstance(part, Piece) else part
            if whole and whole.lane in present:
                scheduler.answered(whole, now)
                free.append(whole.lane)
                served += 1
    assert served
