"""Which waiting requests form the next batch. It keeps no clock and touches no tensor."""

from collections import defaultdict
from dataclasses import dataclass

from afdserve.exchange.lane.remote import RemoteLane, Request
from afdserve.experts import MAX_BATCH_REQUESTS

INFINITY = float("inf")
CATCH_UP_BATCHES = 5
ACTIVE_FOR_WAITS = 4
"""A lane that has dispatched nothing for this many times the bound is idle, and nobody waits."""


@dataclass(slots=True)
class WaitCounters:
    waits: int = 0
    """Batches that were held back for another lane."""
    wait_timeouts: int = 0
    """Those of them that went without it."""
    wait_seconds: float = 0.0


@dataclass(slots=True)
class _Track:
    """Where a lane is: the layer of its request, or of the one expected next."""

    layer: int = 0
    expected_until: float = INFINITY


@dataclass(slots=True)
class _Group:
    requests: list[Request]
    since: float
    """On the idle clock."""
    caught_up: int
    tokens: int = 0
    held_since: float | None = None


class Scheduler:
    """Merges requests for one layer, so that the experts' weights are read once for all.

    With `wait_s` above zero (sync mode) a layer is held while an active lane is on its way to
    it, so lanes that are behind go first, until they have caught up. A lane waits only for the
    same micro-batch of other ranks. With zero (async mode) the layer that has waited longest
    goes at once.

    A hold ends once the rank has stood idle for `wait_s`, or CATCH_UP_BATCHES have overtaken it.
    Time in a queue of other ended holds does not count: behind a long queue every hold would
    end, and lanes would never merge to shorten it.
    """

    def __init__(self, layers: int, max_tokens: int, wait_s: float) -> None:
        self.counters = WaitCounters()
        self._layers, self._max_tokens, self._wait_s = layers, max_tokens, wait_s
        self._tracks: defaultdict[RemoteLane, _Track] = defaultdict(_Track)
        self._groups: dict[tuple[int, int], _Group] = {}
        self._idle_s, self._idle_since = 0.0, INFINITY
        self._caught_up = 0
        """Batches that went without a hold having to end."""

    @property
    def holds(self) -> bool:
        """Whether a batch may wait for other lanes."""
        return self._wait_s > 0

    def _idle_clock(self, now: float) -> float:
        return self._idle_s + max(now - self._idle_since, 0.0)

    def add(self, request: Request, now: float) -> None:
        track = self._tracks[request.lane]
        track.layer, track.expected_until = request.layer, INFINITY
        key = (request.layer, request.lane.number if self.holds else 0)
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = _Group([], self._idle_clock(now), self._caught_up)
        group.requests.append(request)
        group.tokens += request.tokens

    def answered(self, request: Request, now: float) -> None:
        """Also for a request that skipped this shard, and so was never added."""
        until = now + ACTIVE_FOR_WAITS * self._wait_s
        self._tracks[request.lane] = _Track((request.layer + 1) % self._layers, until)

    def forget(self, lane: RemoteLane) -> None:
        self._tracks.pop(lane, None)
        for key, group in list(self._groups.items()):
            group.requests = [request for request in group.requests if request.lane is not lane]
            group.tokens = sum(request.tokens for request in group.requests)
            if not group.requests:
                del self._groups[key]

    def next_batch(self, now: float, *, computing: bool = False) -> list[Request]:
        """Requests for one layer, or none. Groups are kept oldest first, so none starves.

        `computing` says that an earlier batch is still running.
        """
        self._idle_s, self._idle_since = self._idle_clock(now), INFINITY
        for key, group in self._groups.items():
            awaited = self.holds and self._awaits_a_lane(key, group, now)
            if (
                not awaited
                or self._idle_s - group.since >= self._wait_s
                or self._caught_up - group.caught_up >= CATCH_UP_BATCHES
            ):
                self._caught_up += not awaited
                if group.held_since is not None:
                    self.counters.waits += 1
                    self.counters.wait_timeouts += awaited
                    self.counters.wait_seconds += now - group.held_since
                return self._take(key, group)
            if group.held_since is None:
                group.held_since = now
        if not computing:
            self._idle_since = now
        return []

    def patience(self, now: float) -> float:
        """How long `next_batch` would stay empty if nothing else happened."""
        if not self._groups:
            return INFINITY
        start = now - self._idle_clock(now)
        moments = [start + group.since + self._wait_s for group in self._groups.values()]
        moments += [t.expected_until for t in self._tracks.values() if t.expected_until > now]
        return max(min(moments) - now, 0.0)

    def _awaits_a_lane(self, key: tuple[int, int], group: _Group, now: float) -> bool:
        layer, number = key
        here = len(group.requests)
        if group.tokens >= self._max_tokens or here >= min(MAX_BATCH_REQUESTS, len(self._tracks)):
            return False
        coming = sum(
            lane.number == number and track.layer <= layer and track.expected_until > now
            for lane, track in self._tracks.items()
        )
        return coming > here

    def _take(self, key: tuple[int, int], group: _Group) -> list[Request]:
        count, tokens = 0, 0
        for request in group.requests[:MAX_BATCH_REQUESTS]:
            if count and tokens + request.tokens > self._max_tokens:
                break
            count, tokens = count + 1, tokens + request.tokens
        batch, group.requests = group.requests[:count], group.requests[count:]
        group.tokens -= tokens
        group.held_since = None
        if not group.requests:
            del self._groups[key]
        # From here on the batch is ahead of this layer, and later arrivals need not wait for it.
        following = (key[0] + 1) % self._layers
        for request in batch:
            self._tracks[request.lane].layer = following
        return batch
