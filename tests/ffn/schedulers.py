"""The plain scheduler and the compiled one, given the same calls. They must agree at each."""

import ctypes
from ctypes import byref, c_bool, c_double, c_int64, c_void_p

from afdserve.backends.compiler import load
from afdserve.ffn.compiled import library
from afdserve.ffn.counters import Usage, WaitCounters, WorkCounters
from afdserve.ffn.executor import Queue
from afdserve.ffn.pieces import Piece
from afdserve.ffn.scheduler import Policy, Scheduler

C, INNER = library.library(), load(library.SOURCE, library.FLAGS)
INNER.scheduler_next_batch.restype = c_bool


class BothSchedulers(Scheduler):
    def __init__(self, *policy):
        super().__init__(Policy(*policy), WaitCounters())
        self._counted, self._lanes, self._starts = WaitCounters(), {}, {}
        policy = library.Policy.of(Policy(*policy), self._counted)
        self._shared = policy, Queue(), library.Status(), WorkCounters()
        self._c = c_void_p(C.loop_open(*map(byref, self._shared)))

    def __del__(self):
        C.loop_close(self._c)

    def join(self, lane, tenant, *, waits):
        super().join(lane, tenant, waits=waits)
        unused = map(byref, (library.Words(), library.Place(), Usage(), ctypes.c_double()))
        self._lanes[lane] = c_void_p(
            C.loop_add(self._c, *unused, 0, hash(tenant), lane.number, waits)
        )

    def forget(self, lane):
        super().forget(lane)
        C.loop_forget(self._c, self._lanes.pop(lane))

    def _tell(self, function, request, now):
        sizes = c_int64(request.layer), c_int64(request.tokens)
        function(self._c, self._lanes[request.lane], *sizes, c_double(now))

    def add(self, request, now):
        super().add(request, now)
        self._tell(INNER.scheduler_add, request, now)
        self._starts[request.lane] = 0

    def answered(self, request, now):
        super().answered(request, now)
        self._tell(INNER.scheduler_answered, request, now)

    def finished(self, piece):
        INNER.scheduler_piece_finished(self._c)
        return super().finished(piece)

    def patience(self, now):
        seconds = super().patience(now)
        assert C.scheduler_patience(self._c, now) == seconds
        return seconds

    def next_batch(self, now, *, computing=False):
        batch, other = super().next_batch(now, computing=computing), library.Batch()
        found = INNER.scheduler_next_batch(self._c, c_double(now), c_bool(computing), byref(other))
        assert found == bool(batch) and other.tokens == sum(x.tokens for x in batch)
        assert bytes(self._counted) == bytes(self.counters)
        for request, part in zip(batch, other.parts[: other.count], strict=True):
            lane = request.lane
            assert (part.lane, part.start) == (self._lanes[lane].value, self._starts[lane])
            assert (other.layer, part.tokens) == (request.layer, request.tokens)
            assert other.of_pieces == isinstance(request, Piece)
            self._starts[lane] += request.tokens
        return batch
