"""Which replica answers each shard of each shared lane. It keeps no clock and starts no thread."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from afdserve.exchange.lane.doorbell import Bell
from afdserve.exchange.lane.layout import NO_SLOT, LaneMemory


class Replica(NamedTuple):
    shard: int
    name: str
    """The same to every attention rank, whatever its order of endpoints."""
    ordinal: int
    """This attention rank's number among those that the replica serves."""
    doorbell: Bell


class Failover:
    """Any thread may call it. A waiting request goes to whoever its shard is routed to."""

    def __init__(self, lanes: Sequence[LaneMemory]) -> None:
        self._lanes = lanes
        self._replicas: dict[int, Replica] = {}
        """By slot. It is replaced and never changed, so ringing needs no lock."""
        self._lock = threading.Lock()

    def add(self, slot: int, replica: Replica) -> None:
        """A slot names its shard before it is routed to, or its answers would not count."""
        with self._lock:
            for lane in self._lanes:
                if lane.holds[slot] != replica.shard:
                    lane.stamp[slot] = 0
                    lane.holds[slot] = replica.shard
            self._replicas = {**self._replicas, slot: replica}
            self._route(replica.shard)
        self.ring_all()

    def remove(self, slot: int) -> int:
        """Returns how many requests were waiting for it."""
        with self._lock:
            shard = self._replicas[slot].shard
            self._replicas = {key: kept for key, kept in self._replicas.items() if key != slot}
            requests = [(lane, lane.request[shard]) for lane in self._lanes]
            waiting = sum(
                lane.awaits(shard, request) and lane.asked_slot(shard, request) == slot
                for lane, request in requests
            )
            self._route(shard)
        self.ring_all()
        return waiting

    def _route(self, shard: int) -> None:
        """Whole steps spread over all replicas. In split steps each replica gets one lane number
        from all ranks, since it merges only those, and so reads its weights once a step."""
        replicas = {slot: x for slot, x in sorted(self._replicas.items()) if x.shard == shard}
        slots = list(replicas) or [NO_SLOT]
        by_name = sorted(replicas, key=lambda slot: replicas[slot].name)
        # Each replica numbers its callers in its own order, so all go by the first's.
        ordinal = replicas[slots[0]].ordinal if replicas else 0
        for number, lane in enumerate(self._lanes):
            for_half = by_name[number :: len(self._lanes)] or slots
            lane.route[False][shard] = slots[(ordinal + number) % len(slots)]
            lane.route[True][shard] = for_half[ordinal % len(for_half)]

    def ring(self, slot: int) -> None:
        if (replica := self._replicas.get(slot)) is not None:
            replica.doorbell.ring()

    def ring_all(self) -> None:
        for replica in self._replicas.values():
            replica.doorbell.ring()
