"""Which waiting requests form the next batch. It keeps no clock and reads no tensor.

`compiled/scheduler.c` makes the same decisions, and changes with this file.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from afdserve.exchange.lane.remote import RemoteLane, Request
from afdserve.experts import MAX_BATCH_REQUESTS
from afdserve.ffn.counters import WaitCounters
from afdserve.ffn.pieces import Piece, Pieces

INFINITY = float("inf")
CATCH_UP_BATCHES = 5
ACTIVE_FOR_WAITS = 4
"""A lane that has dispatched nothing for this many times the bound is idle, and nobody waits."""
LONG_TIMES = 4
"""A request of more than a piece over this gives way to those that are shorter by this factor."""
DECODING_FOR_S = 1.0
"""For so long after an answer, a lane is taken to be between two layers or steps."""
_Key = tuple[int, int | None]
"""A layer and a micro-batch. Lanes that do not wait have None, and so merge whatever theirs."""


class Policy(NamedTuple):
    layers: int
    max_tokens: int
    """In one batch."""
    wait_s: float
    piece_tokens: int


@dataclass(slots=True)
class _Track:
    tenant: Hashable
    waits: bool
    layer: int = 0
    """That of the lane's request, or of the one expected next."""
    tokens: int = 0
    """Of its last request."""
    answered_at: float = -INFINITY
    """Infinity while it has a request here."""
    awaited: bool = False
    """Whether others wait for it while it is active."""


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

    Among lanes that wait (sync mode) a layer is held while an active one is on its way to it, so
    lanes that are behind go first, until they have caught up. A lane waits only for the same
    micro-batch of other ranks. Among the others (async mode) the layer that has waited longest
    goes at once.

    A hold ends once the rank has stood idle for `wait_s`, or CATCH_UP_BATCHES have overtaken it.
    Time in a queue of other ended holds does not count: behind a long queue every hold would
    end, and lanes would never merge to shorten it.

    While another tenant sends short requests, a long one is computed in pieces. After a piece,
    every request that waited through it is served before the next piece, and no other is.
    """

    def __init__(self, policy: Policy, counters: WaitCounters) -> None:
        self.counters = counters
        self._layers, self._max_tokens, self._wait_s, piece_tokens = policy
        self._tracks: dict[RemoteLane, _Track] = {}
        self._groups: dict[_Key, _Group] = {}
        self._idle_s, self._idle_since = 0.0, INFINITY
        self._caught_up = 0
        """Batches that went without a hold having to end."""
        self._pieces = Pieces(piece_tokens)
        self._long: dict[Request, _Key] = {}
        """The requests in groups that may have to give way, with their groups' keys."""
        self._owed: set[Request] | None = set()
        """Those that have waited through a piece. None from its end until the next decision."""

    def join(self, lane: RemoteLane, tenant: Hashable, *, waits: bool) -> None:
        """`waits` says whether its batches may be held for other lanes, and theirs for it."""
        self._tracks[lane] = _Track(tenant, waits)

    def _idle_clock(self, now: float) -> float:
        return self._idle_s + max(now - self._idle_since, 0.0)

    def add(self, request: Request, now: float) -> None:
        track = self._tracks[request.lane]
        track.layer, track.answered_at, track.awaited = request.layer, INFINITY, track.waits
        track.tokens = request.tokens
        key = (request.layer, request.lane.number if track.waits else None)
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = _Group([], self._idle_clock(now), self._caught_up)
        group.requests.append(request)
        group.tokens += request.tokens
        if request.tokens * LONG_TIMES > self._pieces.tokens:
            self._long[request] = key

    def finished(self, piece: Piece) -> Request | None:
        """Returns the request, if this was its last piece."""
        self._pieces.finished()
        self._owed = None
        return piece.whole if piece.is_last else None

    def answered(self, request: Request, now: float) -> None:
        """Also for a request that skipped this shard, and so was never added."""
        track = self._tracks[request.lane]
        track.layer, track.answered_at = (request.layer + 1) % self._layers, now
        if not request.tokens:
            track.awaited, track.tokens = track.waits, 0

    def forget(self, lane: RemoteLane) -> None:
        self._tracks.pop(lane, None)
        self._pieces.forget(lane)
        for key, group in list(self._groups.items()):
            self._remove(key, [request for request in group.requests if request.lane is lane])

    def _remove(self, key: _Key, requests: list[Request]) -> None:
        group = self._groups[key]
        if len(requests) == len(group.requests):
            del self._groups[key]
        else:
            group.requests = [request for request in group.requests if request not in requests]
            group.tokens -= sum(request.tokens for request in requests)
        if self._owed:
            self._owed.difference_update(requests)
        for request in requests if self._long else ():
            self._long.pop(request, None)

    def _give_way(self, now: float) -> None:
        decoding: dict[Hashable, int] = {}
        for track in self._tracks.values():
            if track.answered_at + DECODING_FOR_S > now and track.tokens <= self._pieces.tokens:
                decoding[track.tenant] = min(track.tokens, decoding.get(track.tenant, track.tokens))
        # Of the two shortest, one is another tenant's.
        shortest = sorted(decoding.items(), key=lambda pair: pair[1])[:2]
        for request, key in list(self._long.items()):
            track, short = self._tracks[request.lane], request.tokens // LONG_TIMES
            if any(other != track.tenant and tokens <= short for other, tokens in shortest):
                self._remove(key, [request])
                self._pieces.add(request)
                track.awaited = False

    def next_batch(self, now: float, *, computing: bool = False) -> list[Request]:
        """Requests for one layer, or none. Groups are kept oldest first, so none starves.

        `computing` says that an earlier batch is still running.
        """
        self._idle_s, self._idle_since = self._idle_clock(now), INFINITY
        if self._long:
            self._give_way(now)
        if self._owed is None:
            self._owed = {request for group in self._groups.values() for request in group.requests}
        if self._pieces.ready and not self._owed:
            return self._pieces.take()
        for key, group in self._groups.items():
            awaited = key[1] is not None and self._awaits_a_lane(key, group, now)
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
        active_s = ACTIVE_FOR_WAITS * self._wait_s
        moments += [at for t in self._tracks.values() if (at := t.answered_at + active_s) > now]
        return max(min(moments) - now, 0.0)

    def _awaits_a_lane(self, key: _Key, group: _Group, now: float) -> bool:
        layer, number = key
        here = len(group.requests)
        if group.tokens >= self._max_tokens or here >= min(MAX_BATCH_REQUESTS, len(self._tracks)):
            return False
        since = now - ACTIVE_FOR_WAITS * self._wait_s
        coming = sum(
            lane.number == number and track.layer <= layer and track.answered_at > since
            for lane, track in self._tracks.items()
            if track.awaited
        )
        return coming > here

    def _take(self, key: _Key, group: _Group) -> list[Request]:
        count, tokens = 0, 0
        for request in group.requests[:MAX_BATCH_REQUESTS]:
            if count and tokens + request.tokens > self._max_tokens:
                break
            count, tokens = count + 1, tokens + request.tokens
        batch, group.held_since = group.requests[:count], None
        self._remove(key, batch)
        # From here on the batch is ahead of this layer, and later arrivals need not wait for it.
        following = (key[0] + 1) % self._layers
        for request in batch:
            self._tracks[request.lane].layer = following
        return batch
