"""The FFN rank's one working thread: take requests, batch them, compute, answer.

`plain_loop.py` does that in Python, and is the reference. `compiled/` does it in C.
"""

import ctypes
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from afdserve.errors import AfdError
from afdserve.exchange.control.messages import Caller
from afdserve.exchange.lane.doorbell import Doorbell, PollPolicy
from afdserve.exchange.lane.remote import RemoteLane, Request
from afdserve.ffn.counters import Usage, WaitCounters, WorkCounters
from afdserve.ffn.executor import Executor
from afdserve.ffn.scheduler import Policy
from afdserve.ffn.tenants import Tenants

DEVICE_TIMEOUT_S = 120.0
T = TypeVar("T")


class Owner(NamedTuple):
    tenant: str
    waits: bool
    usage: Usage
    answer_seconds: ctypes.c_double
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


class Loop(ABC):
    """Everything that touches a device runs here.

    Other threads read the counters, and use `call`, `stop` and `hung_after`.
    """

    name: str
    is_compiled = False

    def __init__(self, executor: Executor, policy: Policy, doorbell: Doorbell) -> None:
        self.counters, self.wait_counters, self.tenants = WorkCounters(), WaitCounters(), Tenants()
        self.executor, self._policy, self._doorbell = executor, policy, doorbell
        self._owners: dict[RemoteLane, Owner] = {}
        self._polled = False
        """Whether any lane is."""
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._poll_policy = PollPolicy()
        self._in_step_s: list[float] | None = None
        """While `_step` runs, the time that `hung_after` has seen it take."""
        self._stopping = False

    @abstractmethod
    def _join(self, lane: RemoteLane, tenant: Hashable, owner: Owner) -> None: ...

    @abstractmethod
    def _forget(self, lane: RemoteLane) -> None:
        """Batches that were started may still hold its rows, and will not answer it."""

    @abstractmethod
    def _step(self) -> bool:
        """Answer, take and start what can be. Returns whether to step again before any waiting."""

    @abstractmethod
    def _collect(self) -> None:
        """Answer the batches that have finished, and start none."""

    @abstractmethod
    def _busy(self) -> bool:
        """Whether a batch has been started and not collected."""

    @abstractmethod
    def _patience(self) -> float:
        """As `Scheduler.patience`."""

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
        if (taken := self._in_step_s) is None:
            return None
        taken.append(seconds)
        return _device_hangs() if sum(taken) > DEVICE_TIMEOUT_S else None

    def answer_seconds(self, lane: RemoteLane) -> float:
        """The time that its requests have spent here. Any thread may ask."""
        owner = self._owners.get(lane)
        return owner.answer_seconds.value if owner else 0.0

    def add(self, lane: RemoteLane, on_error: Callable[[Exception], None], caller: Caller) -> None:
        waits = self._policy.wait_s > 0 and not caller.is_async
        usage = self.tenants.attach(caller.tenant)
        owner = Owner(caller.tenant, waits, usage, ctypes.c_double(), on_error)
        # Servers that share a name, as a model's prefill and decode do by default, are kept apart.
        self._join(lane, (caller.server, caller.tenant), owner)
        self._owners[lane] = owner
        self._lanes_changed()

    def _lanes_changed(self) -> None:
        self._polled = any(lane.polled for lane in self._owners)
        sharing = Counter(lane.number for lane, owner in self._owners.items() if owner.waits)
        for lane, owner in self._owners.items():
            lane.follow(owner.waits and sharing[lane.number] > 1)

    def remove(self, lane: RemoteLane) -> None:
        """When this returns, the device no longer refers to the lane's memory."""
        self._drop(lane)
        self._drain()

    def _drop(self, lane: RemoteLane, error: Exception | None = None) -> None:
        if (owner := self._owners.pop(lane, None)) is None:
            return
        self._forget(lane)
        self.tenants.detach(owner.tenant)
        self._lanes_changed()
        if error is not None:
            owner.on_error(error)

    def _take(self, lanes: list[RemoteLane]) -> Iterator[Request]:
        for lane in lanes:
            try:
                request = lane.take()
            except (RuntimeError, OSError) as error:
                self._drop(lane, error)
                continue
            if request is not None:
                yield request

    def _tell_answered(self, request: Request) -> bool:
        """Returns whether its lane is still here."""
        try:
            request.lane.answered(request)
        except (RuntimeError, OSError) as error:
            self._drop(request.lane, error)
            return False
        return True

    def _check_progress(self, progress_at: float) -> None:
        if self._busy() and time.monotonic() - progress_at > DEVICE_TIMEOUT_S:
            raise _device_hangs()

    def _drain(self) -> None:
        while self._busy():
            self._collect()

    def run(self) -> None:
        while not self._stopping:
            while self._calls:
                _fulfil(*self._calls.popleft())
            self._in_step_s = []
            again = self._step()
            self._in_step_s = None
            if not again and self._doorbell.wait(self._timeout()):
                self._poll_policy.saw_activity()
        self._drain()

    def _timeout(self) -> float:
        if self._busy():
            return 0.0
        timeout = self._poll_policy.timeout(polled=self._polled)
        return timeout and min(timeout, self._patience())
