"""The FFN rank on a GPU: one graph replay reads the lanes, computes and writes the answers.

A graph is captured for each layer and bucket of token counts. It holds no lane's address: the
host writes a table of the batch's requests to pinned memory, and the graph's first kernel reads
it. So lanes come and go without capturing again. The last kernel counts the batch as complete, and
the host then stamps the lanes, while the device is already at the next batch.
"""

import bisect
import ctypes
import struct
from collections import deque
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from afdserve.backends import backend_of
from afdserve.backends.cuda.driver import GraphLauncher
from afdserve.backends.cuda.early_launch import after_previous
from afdserve.backends.memory import HostRegion
from afdserve.exchange.control.messages import Identity
from afdserve.exchange.lane.layout import dtype_of
from afdserve.exchange.lane.remote import Request
from afdserve.experts.bank import ExpertLayer
from afdserve.experts.cuda.batch import COLUMNS, IS_FAR, IS_QUANTISED, ROWS, Batch
from afdserve.ffn.executor import IN_FLIGHT, MAX_BATCH_TOKENS, Queue, QueuedExecutor
from afdserve.placement import entry

BUCKETS = (
    1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096,
)  # fmt: skip
"""Token counts with graphs. A larger batch runs long enough to hide its launches."""
ROW_BYTES = 8 * COLUMNS.value
TABLE_BYTES = ROWS.value * ROW_BYTES
TABLES = tl.constexpr(IN_FLIGHT)
SPAN = struct.Struct("2q")


@triton.jit
def _fetch(tables, table, completed, EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    """Copy this batch's table from the host, each word once and in wide reads."""
    after_previous(EARLY)
    cells = tl.arange(0, ROWS * COLUMNS)
    source = tables + (tl.load(completed) + 1) % TABLES * (ROWS * COLUMNS)
    tl.store(table + cells, tl.load(source + cells, cache_modifier=".cv"))


@triton.jit
def _finish(completed, completed_on_host, EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    """The system-wide atomic is there as a fence between the answers and the count."""
    after_previous(EARLY)
    serial = tl.atomic_add(completed, 1, sem="acq_rel", scope="sys") + 1
    tl.store(completed_on_host, serial)


class CudaExecutor(QueuedExecutor):
    def __init__(
        self,
        layers: Sequence[ExpertLayer],
        experts: Sequence[int],
        identity: Identity,
        device: torch.device,
    ) -> None:
        super().__init__(layers, experts)
        self.takes_fp8_rows = all(bank.takes_fp8_rows for bank in self.banks)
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
        tables = self._region.data.data_ptr()
        self.queue = Queue(tables, tables + IN_FLIGHT * TABLE_BYTES, COLUMNS.value)
        self._in_flight: deque[tuple[int, list[Request]]] = deque()

    def _launch(self, layer: int, tokens: int) -> None:
        batch = self._batch
        _fetch[(1,)](self._tables, batch.table, self._completed, num_warps=8, **batch.early)
        self.banks[layer].serve(batch, tokens)
        _finish[(1,)](self._completed, self._completed_on_host, num_warps=1, **batch.early)

    def warm_up(self) -> None:
        """Compile every kernel and size every workspace, on empty batches."""
        for tokens in (MAX_BATCH_TOKENS, *reversed(BUCKETS)):
            for layer in range(len(self.banks)):  # Layers may differ in dtype and kernel.
                self._launch(layer, tokens)
        torch.cuda.synchronize()

    def capture(self) -> None:
        """Call after `warm_up`."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.current_stream()
        handles = (ctypes.c_void_p * (len(self.banks) * len(BUCKETS)))()
        with torch.cuda.stream(torch.cuda.Stream()):
            for bucket, tokens in reversed(list(enumerate(BUCKETS))):
                for layer in range(len(self.banks)):
                    graph = torch.cuda.CUDAGraph()
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    self._launch(layer, tokens)
                    graph.capture_end()
                    self._replays[layer, tokens] = GraphLauncher(graph, stream)
                    handles[layer * len(BUCKETS) + bucket] = graph.raw_cuda_graph_exec()
        torch.cuda.synchronize()
        queue = self.queue
        queue.launch = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuGraphLaunch, ctypes.c_void_p)
        queue.stream, queue.graphs = stream.cuda_stream, handles
        queue.buckets, queue.bucket_count = (ctypes.c_int64 * len(BUCKETS))(*BUCKETS), len(BUCKETS)

    def constants(self, request: Request) -> Sequence[int]:
        """Far rows are copied once, as the kernels read each many times. Either way is correct."""
        hidden = request.rows.hidden
        far, quantised = not self._backend.is_near(hidden.data_ptr()), hidden.dtype == torch.uint8
        return far * IS_FAR.value | quantised * IS_QUANTISED.value, entry(
            request.lane.context.shard
        )

    def launch(self, layer: int, tokens: int) -> None:
        if tokens <= BUCKETS[-1] and self._replays:
            self._replays[layer, BUCKETS[bisect.bisect_left(BUCKETS, tokens)]]()
        else:
            # Kernels are specialised on divisibility, and compiling one would stall every lane.
            self._launch(layer, min(tokens + -tokens % 16, MAX_BATCH_TOKENS))

    def start(self, batch: list[Request]) -> None:
        serial = 1 + (self._in_flight[-1][0] if self._in_flight else self._completed_count[0])
        table, tokens = [], 0
        for request in batch:
            if not request.addresses:
                cells = *(part.data_ptr() for part in request.rows), *self.constants(request)
                request.addresses = struct.pack(f"{len(cells)}q", *cells)
            row = SPAN.pack(tokens, tokens + request.tokens) + request.addresses
            table.append(row.ljust(ROW_BYTES, b"\0"))
            tokens += request.tokens
        at = serial % IN_FLIGHT * TABLE_BYTES
        self._region.view[at : at + TABLE_BYTES] = b"".join(table).ljust(TABLE_BYTES, b"\0")
        self.launch(batch[0].layer, tokens)
        self._in_flight.append((serial, batch))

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
