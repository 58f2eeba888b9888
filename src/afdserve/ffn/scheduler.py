"""Which waiting requests form the next batch. It keeps no clock and touches no tensor."""

from dataclasses import dataclass

from afdserve.exchange.inbox import Inbox, Request

MAX_BATCH_REQUESTS = 32
ACTIVE_FOR_WAITS = 4
"""A lane that has posted nothing for this many times the bound is idle, and nobody waits."""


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

    layer: int
    expected_until: float = float("inf")


@dataclass(slots=True)
class _Group:
    requests: list[Request]
    since: float
    held_since: float | None = None


class Scheduler:
    """Merges requests for one layer, so that the experts' weights are read once for all.

    With `wait_s` above zero (sync mode) a layer is held, for at most that long, while an active
    lane is on its way to it; and lanes that are behind go first, until they have caught up. A
    lane waits only for the same micro-batch of other ranks. With zero (async mode) the layer
    that has waited longest goes at once.
    """

    def __init__(self, layers: int, max_tokens: int, wait_s: float) -> None:
        self.counters = WaitCounters()
        self._layers, self._max_tokens, self._wait_s = layers, max_tokens, wait_s
        self._tracks: dict[Inbox, _Track] = {}
        self._groups: dict[tuple[int, int], _Group] = {}

    def add(self, request: Request, now: float) -> None:
        self._tracks[request.inbox] = _Track(request.layer)
        key = (request.layer, request.inbox.lane if self._wait_s else 0)
        self._groups.setdefault(key, _Group([], now)).requests.append(request)

    def answered(self, request: Request, now: float) -> None:
        if request.inbox in self._tracks:
            until = now + ACTIVE_FOR_WAITS * self._wait_s
            self._tracks[request.inbox] = _Track((request.layer + 1) % self._layers, until)

    def forget(self, inbox: Inbox) -> None:
        self._tracks.pop(inbox, None)
        for key, group in list(self._groups.items()):
            group.requests = [request for request in group.requests if request.inbox is not inbox]
            if not group.requests:
                del self._groups[key]

    def next_batch(self, now: float) -> list[Request]:
        """Requests for one layer, or none. Groups are kept oldest first, so none starves."""
        for key, group in self._groups.items():
            awaited = self._wait_s > 0 and self._awaits_a_lane(key, group, now)
            if not awaited or now - group.since >= self._wait_s:
                if group.held_since is not None:
                    self.counters.waits += 1
                    self.counters.wait_timeouts += awaited
                    self.counters.wait_seconds += now - group.held_since
                return self._take(key, group)
            if group.held_since is None:
                group.held_since = now
        return []

    def patience(self, now: float) -> float:
        """How long `next_batch` would stay empty if nothing else happened."""
        if not self._groups:
            return float("inf")
        moments = [group.since + self._wait_s for group in self._groups.values()]
        moments += [t.expected_until for t in self._tracks.values() if t.expected_until > now]
        return max(min(moments) - now, 0.0)

    def _awaits_a_lane(self, key: tuple[int, int], group: _Group, now: float) -> bool:
        layer, lane = key
        tokens = sum(request.tokens for request in group.requests)
        if tokens >= self._max_tokens or len(group.requests) >= MAX_BATCH_REQUESTS:
            return False
        coming = sum(
            inbox.lane == lane and track.layer <= layer and track.expected_until > now
            for inbox, track in self._tracks.items()
        )
        return coming > len(group.requests)

    def _take(self, key: tuple[int, int], group: _Group) -> list[Request]:
        count, tokens = 0, 0
        for request in group.requests[:MAX_BATCH_REQUESTS]:
            tokens += request.tokens
            if count and tokens > self._max_tokens:
                break
            count += 1
        batch, group.requests = group.requests[:count], group.requests[count:]
        group.held_since = None
        if not group.requests:
            del self._groups[key]
        # From here on the batch is ahead of this layer, and later arrivals need not wait for it.
        for request in batch:
            self._tracks[request.inbox].layer = (request.layer + 1) % self._layers
        return batch
