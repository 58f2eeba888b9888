"""The loop in Python. It is the reference for the compiled one, and needs no C compiler."""

import bisect
import time
from collections.abc import Hashable

from afdserve.exchange.control.messages import BATCH_TOKEN_BOUNDS
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.remote import RemoteLane, Request
from afdserve.ffn.executor import Executor
from afdserve.ffn.loop import Loop, Owner
from afdserve.ffn.pieces import Piece
from afdserve.ffn.scheduler import Policy, Scheduler


class PlainLoop(Loop):
    name = "plain"

    def __init__(self, executor: Executor, policy: Policy, doorbell: Doorbell) -> None:
        super().__init__(executor, policy, doorbell)
        self._scheduler = Scheduler(policy, self.wait_counters)
        self._free: dict[RemoteLane, tuple[int, float]] = {}
        """The lanes with no request here, and each one's last layer and when that was answered."""
        self._progress_at = 0.0

    def _join(self, lane: RemoteLane, tenant: Hashable, owner: Owner) -> None:
        self._free[lane] = 0, 0.0
        self._scheduler.join(lane, tenant, waits=owner.waits)

    def _forget(self, lane: RemoteLane) -> None:
        self._free.pop(lane, None)
        self._scheduler.forget(lane)

    def _busy(self) -> bool:
        return self.executor.busy

    def _patience(self) -> float:
        return self._scheduler.patience(time.monotonic())

    def _step(self) -> bool:
        self._collect()
        now = time.monotonic()
        for request in self._take(list(self._free)):
            self._admit(request, now)
        if not self.executor.has_room:
            return False
        busy = self.executor.busy
        batch = self._scheduler.next_batch(now, computing=busy)
        if not batch:
            return False
        if not busy:
            self._progress_at = time.monotonic()
        self.executor.start(batch)
        counters, tokens = self.counters, sum(request.tokens for request in batch)
        counters.batches += 1
        counters.tokens += tokens
        counters.batch_sizes[bisect.bisect_left(BATCH_TOKEN_BOUNDS, tokens)] += 1
        self._collect()
        return True

    def _admit(self, request: Request, now: float) -> None:
        request.seen_at = now
        last_layer, answered_at = self._free.pop(request.lane)
        # A longer gap holds layers that skipped this shard unseen, and perhaps a step's end.
        if request.layer and answered_at and 0 <= request.layer - last_layer <= 1:
            self.counters.attention_seconds += now - answered_at
        if request.tokens:
            self._scheduler.add(request, now)
        else:
            self._poll_policy.saw_activity()
            self._answer(request, now)

    def _collect(self) -> None:
        if finished := self.executor.finished():
            now = time.monotonic()
            seconds, self._progress_at = now - self._progress_at, now
            self.counters.compute_seconds += seconds
            self._poll_policy.saw_activity()
            token_s = seconds / sum([request.tokens for request in finished])
            for request in finished:
                whole = self._scheduler.finished(request) if isinstance(request, Piece) else request
                if (owner := self._owners.get(request.lane)) is None:
                    continue
                usage = owner.usage
                usage.tokens += request.tokens
                usage.compute_seconds += token_s * request.tokens
                if whole is not None:
                    self.counters.requests += 1
                    usage.requests += 1
                    usage.answer_seconds += now - whole.seen_at
                    self._answer(whole, now)
        self._check_progress(self._progress_at)

    def _answer(self, request: Request, now: float) -> None:
        if self._tell_answered(request):
            self._free[request.lane] = request.layer, now
            self._owners[request.lane].answer_seconds.value += now - request.seen_at
            self.counters.answer_seconds += now - request.seen_at
            self._scheduler.answered(request, now)
