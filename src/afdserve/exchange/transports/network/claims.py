"""Who may write to a lane's common answers, whose rows belong to other shards in each request.

A late answer would land on another's. So no FFN rank is asked while an answer could still arrive
for an earlier request, or for the same shard. One process carries all the common slots of a lane.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Protocol

from afdserve.exchange.lane.layout import LaneMemory


class Writer(Protocol):
    @property
    def may_write(self) -> bool:
        """False, for good, once its connection has ended and no transfer is left of it."""


class Claims:
    """Of one lane. Any thread may call it, and whoever is turned away must ask again."""

    def __init__(self) -> None:
        self.contested = False
        """Whether the last to ask was turned away by another's claim."""
        self._request = 0
        self._writers: dict[int, Writer] = {}
        self._lock = threading.Lock()

    def take(self, memory: LaneMemory, shard: int, request: int, writer: Writer) -> bool:
        """Call it after reading the request's picks, which were whole if this succeeds."""
        with self._lock:
            # A second answer would change the first while it is being combined.
            if not memory.awaits(shard, request) or memory.request[shard] != request:
                return False
            writers = self._writers
            rivals = writers.keys() & {shard} if request == self._request else set(writers)
            self.contested = any(writers[rival].may_write for rival in rivals)
            if self.contested:
                return False
            for rival in rivals:
                del writers[rival]
            self._request, writers[shard] = request, writer
            return True

    @contextlib.contextmanager
    def ending(self, shard: int) -> Iterator[None]:
        """Stamp inside it, so that others see the answer and the claim's end together."""
        with self._lock:
            del self._writers[shard]
            yield
