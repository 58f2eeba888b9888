"""Watches shared lanes for requests that nobody serves. It keeps no clock and starts no thread."""

from collections.abc import Sequence

from afdserve.exchange.lane.layout import NO_SLOT, LaneMemory, layer_of, wake_value

Wait = tuple[LaneMemory, int, int]
"""A lane, a shard, and the request."""


class Watchdog:
    def __init__(self, lanes: Sequence[LaneMemory], shards: int) -> None:
        self._lanes, self._shards = lanes, range(shards)
        self._stalled_since: dict[Wait, float] = {}
        self._asleep: set[Wait] = set()

    def _waits(self) -> list[Wait]:
        return [
            (lane, shard, lane.request[shard]) for lane in self._lanes for shard in self._shards
        ]

    @property
    def faulted(self) -> bool:
        """Whether a stream has gone on without an answer."""
        return any(lane.fault[0] for lane in self._lanes)

    def stalls(self, now: float) -> list[tuple[int, float]]:
        """Each shard that a request has lost, with the seconds since.

        That clock runs until the request is answered, so a rank that keeps returning and failing
        cannot hold it for ever.
        """
        self._stalled_since = {
            (lane, shard, request): self._stalled_since.get((lane, shard, request), now)
            for lane, shard, request in self._waits()
            if lane.awaits(shard, request)
            and (
                (lane, shard, request) in self._stalled_since
                or lane.asked_slot(shard, request) == NO_SLOT
            )
        }
        return [(shard, now - since) for (_, shard, _), since in self._stalled_since.items()]

    def repeat_lost_wakes(self) -> None:
        """A replaced rank's late wake may have overwritten the right one.

        Seen only once, it is more likely the next dispatch, which clears it before it publishes.
        """
        asleep = {
            (lane, shard, request)
            for lane, shard, request in self._waits()
            if request
            and not lane.awaits(shard, request)
            and lane.wake[shard] != wake_value(layer_of(request))
        }
        for lane, shard, request in asleep & self._asleep:
            lane.mark_awake(shard, request)
        self._asleep = asleep

    def release(self) -> None:
        """Let every stream that waits go on, without its answer."""
        for lane, shard, request in self._waits():
            lane.mark_awake(shard, request)
