"""The FFN rank's one working thread: take requests, batch them, compute, answer."""

import bisect
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from afdserve.errors import AfdError
from afdserve.exchange.control.messages import BATCH_TOKEN_BOUNDS, Caller
from afdserve.exchange.lane.doorbell import Doorbell, PollPolicy
from afdserve.exchange.lane.remote import RemoteLane, Request
from afdserve.ffn.executor import Executor
from afdserve.ffn.pieces import Piece
from afdserve.ffn.scheduler import Scheduler
from afdserve.ffn.tenants import Tenants, Usage

DEVICE_TIMEOUT_S = 120.0
T = TypeVar("T")


@dataclass(slots=True)
class WorkCounters:
    requests: int = 0
    batches: int = 0
    tokens: int = 0
    batch_sizes: list[int] = field(default_factory=lambda: [0] * len(BATCH_TOKEN_BOUNDS))
    """How many batches fell into each bucket of BATCH_TOKEN_BOUNDS."""
    compute_seconds: float = 0.0
    answer_seconds: float = 0.0
    """Summed over requests, from when each was seen until it was answered."""
    attention_seconds: float = 0.0
    """Summed over requests within a step, from a lane's answer until its next request."""


class _Owner(NamedTuple):
    tenant: str
    usage: Usage
    on_error: Callable[[Exception], None]


def _fulfil(function: Callable[[], T], future: "Future[T]") -> None:
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)


def _device_hangs() -> AfdError:
    return AfdError(
        f"The device has not finished a batch in {DEVICE_TIMEOUT_S:g} s. "
        "Check its health, and restart this rank."
    )


class Loop:
    """Everything that touches a device runs here.

    Other threads read the counters, and use `call`, `stop` and `hung_after`.
    """

    def __init__(self, executor: Executor, scheduler: Scheduler, doorbell: Doorbell) -> None:
        self.scheduler, self.counters, self.tenants = scheduler, WorkCounters(), Tenants()
        self.executor, self._doorbell = executor, doorbell
        self._owners: dict[RemoteLane, _Owner] = {}
        self._free: dict[RemoteLane, tuple[int, float]] = {}
        """The lanes with no request here, and each one's last layer and when that was answered."""
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._poll_policy = PollPolicy()
        self._progress_at = 0.0
        self._in_executor_s: list[float] | None = None
        """While `Executor.start` runs, the time that `hung_after` has seen it take."""
        self._stopping = False

    def call(self, function: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        self._calls.append((function, future))
        self._doorbell.ring()
        return future

    def stop(self) -> None:
        """Safe in a signal handler. Batches that were started are still answered."""
        self._stopping = True
        self._doorbell.ring()

    def hung_after(self, seconds: float) -> AfdError | None:
        """Call it every `seconds`. It reads no clock, so a suspended process does not look hung."""
        if (taken := self._in_executor_s) is None:
            return None
        taken.append(seconds)
        return _device_hangs() if sum(taken) > DEVICE_TIMEOUT_S else None

    def add(self, lane: RemoteLane, on_error: Callable[[Exception], None], caller: Caller) -> None:
        self._owners[lane] = _Owner(caller.tenant, self.tenants.attach(caller.tenant), on_error)
        self._free[lane] = 0, 0.0
        # Servers that share a name, as a model's prefill and decode do by default, are kept apart.
        self.scheduler.join(lane, (caller.server, caller.tenant), is_async=caller.is_async)
        self._choose_lanes_to_follow()

    def _choose_lanes_to_follow(self) -> None:
        waits = self.scheduler.waits
        sharing = Counter(lane.number for lane in self._owners if waits(lane))
        for lane in self._owners:
            lane.follow(waits(lane) and sharing[lane.number] > 1)

    def remove(self, lane: RemoteLane) -> None:
        """When this returns, the device no longer refers to the lane's memory."""
        self._drop(lane)
        self._drain()

    def _drop(self, lane: RemoteLane, error: Exception | None = None) -> None:
        if (owner := self._owners.pop(lane, None)) is None:
            return
        self._free.pop(lane, None)
        self.scheduler.forget(lane)
        self.tenants.detach(owner.tenant)
        self._choose_lanes_to_follow()
        if error is not None:
            owner.on_error(error)

    def _drain(self) -> None:
        while self.executor.busy:
            self._collect()

    def run(self) -> None:
        while not self._stopping:
            while self._calls:
                _fulfil(*self._calls.popleft())
            if not self._step() and self._doorbell.wait(self._timeout()):
                self._poll_policy.saw_activity()
        self._drain()

    def _timeout(self) -> float:
        if self.executor.busy:
            return 0.0
        timeout = self._poll_policy.timeout(polled=any(lane.polled for lane in self._owners))
        return timeout and min(timeout, self.scheduler.patience(time.monotonic()))

    def _step(self) -> bool:
        """Returns whether a batch was started."""
        self._collect()
        now = time.monotonic()
        for lane in list(self._free):
            try:
                request = lane.take()
            except (RuntimeError, OSError) as error:
                self._drop(lane, error)
                continue
            if request is not None:
                self._admit(request, now)
        if not self.executor.has_room:
            return False
        busy = self.executor.busy
        batch = self.scheduler.next_batch(now, computing=busy)
        if not batch:
            return False
        if not busy:
            self._progress_at = time.monotonic()
        self._in_executor_s = []
        self.executor.start(batch)
        self._in_executor_s = None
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
            self.scheduler.add(request, now)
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
                whole = self.scheduler.finished(request) if isinstance(request, Piece) else request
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
        if self.executor.busy and time.monotonic() - self._progress_at > DEVICE_TIMEOUT_S:
            raise _device_hangs()

    def _answer(self, request: Request, now: float) -> None:
        lane = request.lane
        try:
            lane.answered(request)
        except (RuntimeError, OSError) as error:
            self._drop(lane, error)
            return
        self._free[lane] = request.layer, now
        lane.answer_seconds += now - request.seen_at
        self.counters.answer_seconds += now - request.seen_at
        self.scheduler.answered(request, now)
