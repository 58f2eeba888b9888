"""The FFN rank on a GPU: one graph replay reads the lanes, computes and answers.

A graph is captured for each layer and bucket of token counts. It holds no lane's address: the
host writes a table of the batch's requests to pinned memory, and the graph's first kernel reads
it. So lanes come and go without capturing again.
"""

import bisect
import struct
from collections import deque
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from afdserve.backends import backend_of
from afdserve.backends.base import Backend
from afdserve.backends.cuda.driver import GraphLauncher
from afdserve.backends.cuda.early_launch import after_previous
from afdserve.backends.memory import HostRegion
from afdserve.exchange.control.messages import Identity
from afdserve.exchange.lane.layout import dtype_of
from afdserve.exchange.lane.remote import Request
from afdserve.exchange.lane.stream import wake_value_of
from afdserve.experts.bank import ExpertLayer
from afdserve.experts.cuda.batch import COLUMNS, FIRST, HIDDEN, ROWS, Batch
from afdserve.ffn.executor import MAX_BATCH_TOKENS, Executor
from afdserve.placement import entry

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
"""Token counts with graphs. A larger batch runs long enough to hide its launches."""
IN_FLIGHT = 2
"""One batch runs while the next is queued; deciding any earlier would merge fewer requests."""

# The table's columns after the batch's own. From HIDDEN to WAKE_AT they are a lane's constants.
REQUEST_AT, STAMP_AT, WAKE_AT, STAMP = (tl.constexpr(FIRST.value + 1 + field) for field in range(4))
ADDRESSES = struct.Struct(f"{STAMP.value - HIDDEN.value}q")
ROW = struct.Struct(f"2q{ADDRESSES.size}sq{8 * (COLUMNS.value - STAMP.value - 1)}x")
TABLE_BYTES = ROWS.value * ROW.size
TABLES = tl.constexpr(IN_FLIGHT)


@triton.jit
def _fetch(tables, table, completed, EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    """Copy this batch's table from the host, each word once and in wide reads."""
    after_previous(EARLY)
    cells = tl.arange(0, ROWS * COLUMNS)
    source = tables + (tl.load(completed) + 1) % TABLES * (ROWS * COLUMNS)
    tl.store(table + cells, tl.load(source + cells, cache_modifier=".cv"))


@triton.jit
def _announce(table, completed, completed_on_host, EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    """Stamp, then wake. Each system-wide atomic is there as a fence between the stores."""
    entries = table + tl.arange(0, ROWS) * COLUMNS
    stamp_at, stamp = tl.load(entries + STAMP_AT), tl.load(entries + STAMP)
    wake_at, wake = tl.load(entries + WAKE_AT), wake_value_of(stamp)
    request_at = tl.load(entries + REQUEST_AT).to(tl.pointer_type(tl.int64))
    after_previous(EARLY)
    # A lane that has moved on, because a replica answered first, must not be woken.
    request = tl.load(request_at, stamp_at != 0, other=-1, volatile=True)
    serial = tl.atomic_add(completed, 1, sem="acq_rel", scope="sys") + 1
    tl.debug_barrier()
    tl.store(stamp_at.to(tl.pointer_type(tl.int64)), stamp, stamp_at != 0)
    tl.debug_barrier()
    tl.atomic_xchg(completed, serial, sem="acq_rel", scope="sys")
    tl.debug_barrier()
    tl.store(wake_at.to(tl.pointer_type(tl.int32)), wake, request == stamp)
    tl.store(completed_on_host, serial)


def _addresses(request: Request, backend: Backend) -> bytes:
    """Far rows are copied once, as the kernels read each many times. Either way is correct."""
    addresses = [part.data_ptr() for part in request.rows]
    far, first = not backend.is_near(addresses[0]), entry(request.lane.context.shard)
    return ADDRESSES.pack(*addresses, far, first, *(request.signal or (0, 0, 0)))


class CudaExecutor(Executor):
    def __init__(
        self,
        layers: Sequence[ExpertLayer],
        experts: Sequence[int],
        identity: Identity,
        device: torch.device,
    ) -> None:
        super().__init__(layers, experts)
        self._backend = backend_of(device)
        self._batch = Batch(
            len(experts), identity.hidden_size, identity.top_k, dtype_of(identity),
            MAX_BATCH_TOKENS, device,
        )  # fmt: skip
        self._region = HostRegion(IN_FLIGHT * TABLE_BYTES + 8)
        on_device = self._backend.view(self._region).view(torch.int64)
        self._completed_count = self._region.view[-8:].cast("q")
        self._tables, self._completed_on_host = on_device[:-1], on_device[-1:]
        self._completed = torch.zeros(1, dtype=torch.int64, device=device)
        self._replays: dict[tuple[int, int], Callable[[], None]] = {}
        self._started = 0
        self._in_flight: deque[tuple[int, list[Request]]] = deque()

    def _launch(self, layer: int, tokens: int) -> None:
        batch = self._batch
        _fetch[(1,)](self._tables, batch.table, self._completed, num_warps=8, **batch.early)
        self.banks[layer].serve(batch, tokens)
        _announce[(1,)](
            batch.table, self._completed, self._completed_on_host, num_warps=1, **batch.early
        )

    def warm_up(self) -> None:
        """Compile every kernel and size every workspace, on empty batches."""
        for tokens in (MAX_BATCH_TOKENS, MAX_BATCH_TOKENS // 2, MAX_BATCH_TOKENS // 4, *BUCKETS):
            for layer in range(len(self.banks)):  # Layers may differ in dtype and kernel.
                self._started += 1
                self._launch(layer, tokens)
        torch.cuda.synchronize()

    def capture(self) -> None:
        """Call after `warm_up`."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.current_stream()
        with torch.cuda.stream(torch.cuda.Stream()):
            for tokens in reversed(BUCKETS):
                for layer in range(len(self.banks)):
                    graph = torch.cuda.CUDAGraph()
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    self._launch(layer, tokens)
                    graph.capture_end()
                    self._replays[layer, tokens] = GraphLauncher(graph, stream)
        torch.cuda.synchronize()

    def start(self, batch: list[Request]) -> None:
        self._started += 1
        table, tokens = [], 0
        for request in batch:
            if not request.addresses:
                request.addresses = _addresses(request, self._backend)
            table.append(
                ROW.pack(tokens, tokens + request.tokens, request.addresses, request.stamp)
            )
            tokens += request.tokens
        at = self._started % IN_FLIGHT * TABLE_BYTES
        self._region.view[at : at + TABLE_BYTES] = b"".join(table).ljust(TABLE_BYTES, b"\0")
        layer = batch[0].layer
        if tokens <= BUCKETS[-1] and self._replays:
            self._replays[layer, BUCKETS[bisect.bisect_left(BUCKETS, tokens)]]()
        else:
            # Kernels are specialised on divisibility, and compiling one would stall every lane.
            self._launch(layer, min(tokens + -tokens % 16, MAX_BATCH_TOKENS))
        self._in_flight.append((self._started, batch))

    def finished(self) -> list[Request]:
        finished: list[Request] = []
        while self._in_flight and self._in_flight[0][0] <= self._completed_count[0]:
            finished += self._in_flight.popleft()[1]
        return finished

    def expert_load(self) -> dict[str, int]:
        return dict(zip(map(str, self.experts), self._batch.load.tolist(), strict=True))

    @property
    def has_room(self) -> bool:
        return len(self._in_flight) < IN_FLIGHT

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)
