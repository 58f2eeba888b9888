"""The FFN rank on a GPU: one graph replay reads the lanes, computes and writes the answers.

A graph is captured for each layer and bucket of token counts. It holds no lane's address: the
host writes a table of the batch's requests to pinned memory, and the graph's first kernel reads
it. So lanes come and go without capturing again. The last kernel marks the table as done, and the
host then stamps the lanes, while the device is already at the next batch.

Where the kernels allow it, each of the batches in flight has buffers and a stream of its own. One's
rows and answers then cross the link while the other computes.
"""

import bisect
import ctypes
import itertools
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from afdserve.backends import backend_of
from afdserve.backends.cuda.driver import GraphLauncher
from afdserve.backends.cuda.early_launch import after_previous
from afdserve.backends.cuda.fence import system_fence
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
SPAN = struct.Struct("2q")


@triton.jit
def _fetch(on_host, table, EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    """Copy the table from the host, each word once and in wide reads."""
    after_previous(EARLY)
    cells = tl.arange(0, ROWS * COLUMNS)
    tl.store(table + cells, tl.load(on_host + cells, cache_modifier=".cv"))


@triton.jit(do_not_specialize=["table"])
def _finish(done, table, EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    after_previous(EARLY)
    system_fence()
    tl.store(done + table, 1)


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
        self._backend, self._module = backend_of(device), torch.get_device_module(device)
        sizes = len(experts), identity.hidden_size, identity.top_k
        count = IN_FLIGHT if all(bank.keeps_to_its_batch for bank in self.banks) else 1
        self._batches = [
            Batch(*sizes, dtype_of(identity), MAX_BATCH_TOKENS, device) for _ in range(count)
        ]
        self._streams = [self._backend.own_stream() for _ in range(count)]
        self._region = HostRegion(IN_FLIGHT * (TABLE_BYTES + 8))
        on_device, done_at = self._backend.view(self._region), IN_FLIGHT * TABLE_BYTES
        self._tables = on_device[:done_at].view(torch.int64).view(IN_FLIGHT, -1)
        self._done = on_device[done_at:].view(torch.int64)
        self._done_on_host = self._region.view[done_at:].cast("q")
        self._replays: dict[tuple[int, int, int], Callable[[], None]] = {}
        tables = self._region.data.data_ptr()
        self.queue = Queue(tables, tables + done_at, COLUMNS.value)
        self._started = 0
        self._in_flight: deque[tuple[int, list[Request]]] = deque()
        self._backend.synchronize()  # Weights and buffers were written on another stream.

    def _stream(self, table: int) -> Any:
        return self._streams[table % len(self._streams)]

    def _launch(self, table: int, layer: int, tokens: int) -> None:
        batch = self._batches[table % len(self._batches)]
        with self._module.stream(self._stream(table)):
            _fetch[(1,)](self._tables[table], batch.table, num_warps=8, **batch.early)
            self.banks[layer].serve(batch, tokens)
            _finish[(1,)](self._done, table, num_warps=1, **batch.early)

    def warm_up(self) -> None:
        """Compile every kernel and size every workspace, on empty batches."""
        sizes, layers = (MAX_BATCH_TOKENS, *reversed(BUCKETS)), range(len(self.banks))
        for tokens, layer, table in itertools.product(sizes, layers, range(len(self._batches))):
            self._launch(table, layer, tokens)  # Layers may differ in dtype and kernel.
        torch.cuda.synchronize()

    def capture(self) -> None:
        """Call after `warm_up`."""
        pools = {stream: torch.cuda.graph_pool_handle() for stream in self._streams}
        keys = list(itertools.product(range(len(self.banks)), BUCKETS, range(IN_FLIGHT)))
        handles = {}
        for key in sorted(keys, key=lambda key: -key[1]):  # The largest sizes its pool.
            (layer, tokens, table), graph = key, torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream := self._stream(table)):
                graph.capture_begin(pools[stream], capture_error_mode="thread_local")
                self._launch(table, layer, tokens)
                graph.capture_end()
            self._replays[key] = GraphLauncher(graph, stream)
            handles[key] = graph.raw_cuda_graph_exec()
        torch.cuda.synchronize()
        queue = self.queue
        queue.launch = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuGraphLaunch, ctypes.c_void_p)
        queue.streams[:] = [self._stream(table).cuda_stream for table in range(IN_FLIGHT)]
        queue.graphs = (ctypes.c_void_p * len(keys))(*(handles[key] for key in keys))
        queue.buckets, queue.bucket_count = (ctypes.c_int64 * len(BUCKETS))(*BUCKETS), len(BUCKETS)

    def constants(self, request: Request) -> Sequence[int]:
        """Far rows are copied once, as the kernels read each many times. Either way is correct."""
        hidden = request.rows.hidden
        far, quantised = not self._backend.is_near(hidden.data_ptr()), hidden.dtype == torch.uint8
        return far * IS_FAR.value | quantised * IS_QUANTISED.value, entry(
            request.lane.context.shard
        )

    def launch(self, table: int, layer: int, tokens: int) -> None:
        if tokens <= BUCKETS[-1] and self._replays:
            self._replays[layer, BUCKETS[bisect.bisect_left(BUCKETS, tokens)], table]()
        else:
            # Kernels are specialised on divisibility, and compiling one would stall every lane.
            self._launch(table, layer, min(tokens + -tokens % 16, MAX_BATCH_TOKENS))

    def start(self, batch: list[Request]) -> None:
        table, rows, tokens = self._started % IN_FLIGHT, [], 0
        for request in batch:
            if not request.addresses:
                cells = *(part.data_ptr() for part in request.rows), *self.constants(request)
                request.addresses = struct.pack(f"{len(cells)}q", *cells)
            row = SPAN.pack(tokens, tokens + request.tokens) + request.addresses
            rows.append(row.ljust(ROW_BYTES, b"\0"))
            tokens += request.tokens
        at = table * TABLE_BYTES
        self._region.view[at : at + TABLE_BYTES] = b"".join(rows).ljust(TABLE_BYTES, b"\0")
        self._done_on_host[table] = 0
        self._stream(table).wait_stream(self._module.current_stream())  # It may write the rows.
        self.launch(table, batch[0].layer, tokens)
        self._started += 1
        self._in_flight.append((table, batch))

    def finished(self) -> list[Request]:
        finished: list[Request] = []
        while self._in_flight and self._done_on_host[self._in_flight[0][0]]:
            finished += self._in_flight.popleft()[1]
        return finished

    def expert_load(self) -> dict[str, int]:
        loads = zip(*(batch.load.tolist() for batch in self._batches), strict=True)
        return dict(zip(map(str, self.experts), map(sum, loads), strict=True))

    @property
    def has_room(self) -> bool:
        return len(self._in_flight) < IN_FLIGHT

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)
