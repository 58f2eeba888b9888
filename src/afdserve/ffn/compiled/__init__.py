"""The loop in C, which library.py builds.

For mapped lanes on a GPU no Python runs between a request and its answer. On a CPU it runs once
for each batch, to call the kernel. Lanes of other transports take and answer in Python.
"""

import ctypes
import time
import weakref
from collections.abc import Hashable

from afdserve.backends.cpu import host
from afdserve.exchange.lane.layout import Rows
from afdserve.exchange.lane.remote import RankContext, RemoteLane, Request
from afdserve.ffn.compiled import library
from afdserve.ffn.compiled.library import Batch, Place, Status, Words
from afdserve.ffn.executor import IN_FLIGHT, Executor, Queue, QueuedExecutor
from afdserve.ffn.loop import Loop, Owner
from afdserve.ffn.pieces import Piece
from afdserve.ffn.scheduler import Policy

SLICE_S = 0.01
"""The longest stay in C, and so the longest that a `call`, a `stop` or a signal handler waits."""
NO_BELL = -1


def _allocated(address: int | None) -> int:
    if address is None:
        raise MemoryError
    return address


class CompiledLoop(Loop):
    """An executor that is not queued must have finished a batch when its `start` returns."""

    name, is_compiled = "compiled", True

    def __init__(self, executor: Executor, policy: Policy, context: RankContext) -> None:
        super().__init__(executor, policy, context.doorbell)
        self._c, self._status = library.library(), Status()
        self._queued = executor if isinstance(executor, QueuedExecutor) else None
        shared = (
            library.Policy.of(policy, self.wait_counters),
            self._queued.queue if self._queued else Queue(),
            self._status,
            self.counters,
        )
        self._loop = _allocated(self._c.loop_open(*map(ctypes.byref, shared)))
        weakref.finalize(self, self._c.loop_close, self._loop).atexit = False
        self._handles: dict[RemoteLane, int] = {}
        self._requests: dict[int, Request] = {}
        """By handle: a mapped lane's rows, or another's last request."""
        self._placed: dict[int, Rows] = {}
        """By handle: the rows of a lane that is not mapped, as C knows them."""
        self._free: dict[RemoteLane, None] = {}
        """The lanes that are not mapped, and have no request here."""
        self._slice_s, self._bell = SLICE_S, NO_BELL
        self._stages = context.backend is host() and not self._queued
        self._staged: tuple[Rows, Place] | None = None
        """Where the requests of mapped lanes are put side by side, for a kernel on the host."""

    def _place(self, request: Request) -> Place:
        return Place.of(request.rows, self._queued.constants(request) if self._queued else ())

    def _join(self, lane: RemoteLane, tenant: Hashable, owner: Owner) -> None:
        words, place, request = Words(), Place(), None
        if lane.mapped:
            request = Request(lane, 0, 0, lane.mapped[1])
            words, place = Words(**lane.mapped[0]._asdict()), self._place(request)
            if self._stages and self._staged is None:
                tokens = self._policy.max_tokens
                rows = Rows(*(part.new_empty(tokens, *part.shape[1:]) for part in request.rows))
                self._staged = rows, Place.of(rows)
        shared = map(ctypes.byref, (words, place, owner.usage, owner.answer_seconds))
        numbers = lane.capacity, hash(tenant), lane.number, owner.waits
        handle = self._handles[lane] = _allocated(self._c.loop_add(self._loop, *shared, *numbers))
        if request is None:
            self._free[lane] = None
        else:
            self._requests[handle] = request

    def _forget(self, lane: RemoteLane) -> None:
        handle = self._handles.pop(lane)
        self._c.loop_forget(self._loop, handle)
        self._requests.pop(handle, None)
        self._placed.pop(handle, None)
        self._free.pop(lane, None)

    def _lanes_changed(self) -> None:
        super()._lanes_changed()
        unmapped = [lane for lane in self._handles if not lane.mapped]
        self._slice_s = 0.0 if any(lane.polled for lane in unmapped) else SLICE_S
        self._bell = self._doorbell.fd if unmapped else NO_BELL

    def _busy(self) -> bool:
        return bool(self._status.in_flight)

    def _patience(self) -> float:
        return float(self._c.scheduler_patience(self._loop, time.monotonic()))

    def _step(self) -> bool:
        self._collect()
        if self._free:
            for request in self._take(list(self._free)):
                self._admit(request)
        status, polling = self._status, not self._poll_policy.timeout(polled=self._polled)
        address = self._c.loop_serve(self._loop, self._slice_s, polling, self._bell)
        again = bool(address or status.due)
        self._attend()
        if address:
            self._start(address)
        if status.was_active:
            status.was_active = False
            self._poll_policy.saw_activity()
        return again

    def _admit(self, request: Request) -> None:
        del self._free[request.lane]
        handle = self._handles[request.lane]
        self._requests[handle], place = request, None
        if self._queued and request.tokens and self._placed.get(handle) is not request.rows:
            self._placed[handle], place = request.rows, ctypes.byref(self._place(request))
        self._c.loop_admit(self._loop, handle, place, request.layer, request.tokens)

    def _start(self, address: int) -> None:
        batch = Batch.from_address(address)
        if self._queued:
            return self._queued.launch(self._status.started % IN_FLIGHT, batch.layer, batch.tokens)
        if batch.count > 1 and self._staged and self._gather(address, *self._staged):
            rows, place = self._staged
            lane = self._requests[batch.parts[0].lane].lane
            self.executor.start([Request(lane, batch.layer, batch.tokens, rows)])
            self._c.batch_scatter(address, ctypes.byref(place), len(rows) - 1)
        else:
            self.executor.start([self._request_of(batch, at) for at in range(batch.count)])
        self._c.loop_finish(self._loop, 1)
        self._attend()
        self.executor.finished()

    def _gather(self, address: int, rows: Rows, place: Place) -> bool:
        return bool(self._c.batch_gather(address, ctypes.byref(place), len(rows) - 1))

    def _request_of(self, batch: Batch, at: int) -> Request:
        part = batch.parts[at]
        request = self._requests[part.lane]
        if request.lane.mapped:
            request.layer, request.tokens = batch.layer, part.tokens
        return Piece.of(request, part.start, part.tokens) if batch.of_pieces else request

    def _attend(self) -> None:
        while self._status.due:
            request = self._requests[self._c.loop_pop_due(self._loop)]
            if request.lane.mapped:
                # C would not take its request. Python says why, unless the peer has mended it.
                next(self._take([request.lane]), None)
            elif self._tell_answered(request):
                self._free[request.lane] = None

    def _collect(self) -> None:
        if self._status.in_flight:
            self._c.loop_collect(self._loop)
            self._attend()
            self._check_progress(self._status.progress_at)
