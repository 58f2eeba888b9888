"""A shared lane driven by the CPU. It is the reference for `stream.py`."""

import numpy as np
import torch

from afdserve.exchange.lane.base import (
    CHECK_INTERVAL_S,
    LaneContext,
    Routed,
    SharedLane,
    picks_by_shard,
)
from afdserve.exchange.lane.layout import NO_SLOT, LaneMemory, next_request, rows_needing, tokens_of
from afdserve.placement import NOBODY


class HostLane(SharedLane):
    def __init__(self, context: LaneContext, memory: LaneMemory) -> None:
        super().__init__(context, memory)
        self._picks, self._weights = memory.routing(context.backend)
        self._hidden = memory.matrices(context.backend)[0]
        self._answers = [memory.rows(slot, context.backend).answer for slot in range(memory.slots)]
        self._requests = [0] * context.shards
        # Decoding calls this lane for every layer with cold caches, where numpy costs far less.
        self._owners = context.owners.numpy()
        self._routing = self._picks.numpy(), self._weights.numpy()

    def real_rows(self, batch: Routed, rows: range) -> torch.Tensor:
        return torch.tensor([len(rows)], dtype=torch.int32)

    def picks(self, count: int) -> torch.Tensor:
        return self._picks[:count]

    def dispatch(self, layer: int, batch: Routed, rows: range) -> None:
        memory, count, part = self.memory, len(rows), slice(rows.start, rows.stop)
        owners, ids = self._owners[layer], batch.ids.numpy()[part]
        picks = owners.take(ids, mode="clip", out=self._routing[0][:count])
        picks[ids.view(np.uint32) >= len(owners)] = NOBODY
        self._routing[1][:count] = batch.weights.numpy()[part]
        self._hidden[:count] = batch.hidden[part]
        owned = picks_by_shard(picks, len(self._requests))
        memory.sent[0] += sum(owned)
        skip = next_request(self._requests[0], layer, 0, split=batch.split)
        self._requests = [skip | count if any_picks else skip for any_picks in owned]
        for shard, request in enumerate(self._requests):
            memory.request[shard] = request
            slot = memory.asked_slot(shard, request)
            if slot != NO_SLOT and (owned[shard] or memory.follows[slot]):
                self.context.ring(slot)

    def combine(self, out: torch.Tensor) -> None:
        picks = self._routing[0][: len(out)]
        total: torch.Tensor | None = None
        for shard, request in enumerate(self._requests):
            if not tokens_of(request):
                continue
            while (slot := self.memory.answering_slot(shard, request)) is None:
                self.context.check()
                if not self.doorbell.wait(CHECK_INTERVAL_S):
                    self._ring_common_slots()
            if slot in self.memory.common:
                places = self.memory.answer_rows(shard, np.arange(len(out)), picks)
                answer = self._answers[slot][torch.from_numpy(places)]
            else:
                answer = self._answers[slot][: len(out)]
            defined = rows_needing(shard, picks)
            if not defined.all():
                answer = torch.where(torch.from_numpy(defined[:, None]), answer, 0)
            total = answer if total is None else total.float() + answer
        out[:] = 0 if total is None else total

    def _ring_common_slots(self) -> None:
        """One may have had to wait for a late answer to pass."""
        for slot in self.memory.common:
            self.context.ring(slot)
