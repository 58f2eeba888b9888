"""The FFN rank on a GPU: one graph replay gathers from the lanes, computes and answers.

A graph is captured for each layer and bucket of token counts. It holds no lane's address: the
host writes a table of the batch's requests to pinned memory, and the graph's first kernel reads
it. So lanes come and go without capturing again.
"""

import bisect
from collections import deque
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from afdserve.exchange.inbox import Request
from afdserve.exchange.mailbox import dtype_of
from afdserve.exchange.memory import HostRegion
from afdserve.exchange.messages import Identity
from afdserve.ffn.executor import MAX_BATCH_TOKENS, Executor, ExpertLayer
from afdserve.ffn.scheduler import MAX_BATCH_REQUESTS

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
"""Token counts with graphs. A larger batch runs long enough to hide its launches."""
IN_FLIGHT = 2
"""One batch runs while the next is queued; deciding any earlier would merge fewer requests."""

# A table has a row for each request, with these columns.
SERIAL, START, STOP, HIDDEN, IDS, WEIGHTS, ANSWER, STAMP_AT, STAMP, WAKE_AT, WAKE = (
    tl.constexpr(column) for column in range(11)
)
COLUMNS = tl.constexpr(16)
ROWS = tl.constexpr(MAX_BATCH_REQUESTS)
TABLES = tl.constexpr(IN_FLIGHT)
ROUTING_TOKENS = tl.constexpr(32)
NO_SIGNAL = (0, 0, 0, 0)


@triton.jit
def _fetch(tables, table, completed):  # type: ignore[no-untyped-def]
    """Copy this batch's table from the host, blanking rows left over from earlier batches."""
    serial = tl.load(completed) + 1
    rows = tl.arange(0, ROWS)[:, None] * COLUMNS
    cells = rows + tl.arange(0, COLUMNS)[None, :]
    source = tables + (serial % TABLES) * ROWS * COLUMNS
    current = tl.load(source + rows + SERIAL, volatile=True) == serial
    tl.store(table + cells, tl.where(current, tl.load(source + cells, volatile=True), 0))


@triton.jit
def _locate(table, token):  # type: ignore[no-untyped-def]
    """Whether a request owns `token`, that request's row of the table, and the token's place."""
    rows = tl.arange(0, ROWS) * COLUMNS
    owns = (tl.load(table + rows + START) <= token) & (token < tl.load(table + rows + STOP))
    found = tl.max(tl.where(owns, rows, -1))
    entry = table + tl.maximum(found, 0)
    return found >= 0, entry, token - tl.load(entry + START)


@triton.jit(do_not_specialize=["tokens"])
def _gather_routing(  # type: ignore[no-untyped-def]
    table, ids, weights, load, tokens,
    K: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Routing is in host memory, so it is read for many tokens at once, in few transactions."""
    token = tl.program_id(0).to(tl.int64) * ROUTING_TOKENS + tl.arange(0, ROUTING_TOKENS)[:, None]
    rows, k = tl.arange(0, ROWS)[None, :] * COLUMNS, tl.arange(0, BLOCK_K)[None, :]
    owns = (tl.load(table + rows + START) <= token) & (token < tl.load(table + rows + STOP))
    found = tl.max(tl.where(owns, rows, -1), axis=1)[:, None]
    entry, real = table + tl.maximum(found, 0), (found >= 0) & (k < K)
    at = (token - tl.load(entry + START)) * K + k
    expert = tl.load(tl.load(entry + IDS).to(tl.pointer_type(tl.int32)) + at, real, other=-1)
    weight = tl.load(tl.load(entry + WEIGHTS).to(tl.pointer_type(tl.float32)) + at, real, other=0.0)
    held, inside = (expert >= FIRST) & (expert < FIRST + COUNT), (token < tokens) & (k < K)
    tl.store(ids + token * K + k, tl.where(held, expert - FIRST, COUNT), inside)
    tl.store(weights + token * K + k, tl.where(held, weight, 0.0), inside)
    tl.atomic_add(load + (expert - FIRST), 1, held, sem="relaxed")


@triton.jit
def _gather_rows(  # type: ignore[no-untyped-def]
    table, hidden, ids,
    H: tl.constexpr, K: tl.constexpr, COUNT: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    token, h, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_K)
    _, entry, row = _locate(table, token)
    needed = tl.min(tl.load(ids + token * K + k, k < K, other=COUNT)) < COUNT
    lane_hidden = tl.multiple_of(tl.load(entry + HIDDEN).to(hidden.dtype), 16)
    values = tl.load(lane_hidden + row * H + h, needed & (h < H), other=0.0)
    tl.store(hidden + token * H + h, values, h < H)


@triton.jit
def _scatter(table, answers, H: tl.constexpr, BLOCK_H: tl.constexpr):  # type: ignore[no-untyped-def]
    token = tl.program_id(0).to(tl.int64)
    real, entry, row = _locate(table, token)
    h = tl.arange(0, BLOCK_H)
    lane_answer = tl.multiple_of(tl.load(entry + ANSWER).to(answers.dtype), 16)
    tl.store(lane_answer + row * H + h, tl.load(answers + token * H + h, h < H), real & (h < H))


@triton.jit
def _announce(table, completed, completed_on_host):  # type: ignore[no-untyped-def]
    """Stamp, then wake. Each system-wide atomic is there as a fence between the stores."""
    entries = table + tl.arange(0, ROWS) * COLUMNS
    stamp_at, wake_at = tl.load(entries + STAMP_AT), tl.load(entries + WAKE_AT)
    serial = tl.atomic_add(completed, 1, sem="acq_rel", scope="sys") + 1
    tl.debug_barrier()
    tl.store(stamp_at.to(tl.pointer_type(tl.int64)), tl.load(entries + STAMP), stamp_at != 0)
    tl.debug_barrier()
    tl.atomic_xchg(completed, serial, sem="acq_rel", scope="sys")
    tl.debug_barrier()
    wake = tl.load(entries + WAKE).to(tl.int32)
    tl.store(wake_at.to(tl.pointer_type(tl.int32)), wake, wake_at != 0)
    tl.store(completed_on_host, serial)


class CudaExecutor(Executor):
    def __init__(
        self,
        layers: Sequence[ExpertLayer],
        experts: range,
        identity: Identity,
        device: torch.device,
    ) -> None:
        self._layers, self._experts, self._identity = layers, experts, identity
        cells = MAX_BATCH_REQUESTS * COLUMNS.value
        self._region = HostRegion(8 * (IN_FLIGHT * cells + 1))
        on_host = self._region.data.view(torch.int64).numpy()
        on_device = self._region.on(device).view(torch.int64)
        self._tables_on_host = on_host[:-1].reshape(IN_FLIGHT, MAX_BATCH_REQUESTS, -1)
        self._completed_count = self._region.view[-8:].cast("q")
        self._tables, self._completed_on_host = on_device[:-1], on_device[-1:]
        with device:
            self._table = torch.zeros(cells, dtype=torch.int64)
            self._completed = torch.zeros(1, dtype=torch.int64)
            self._load = torch.zeros(len(experts), dtype=torch.int64)
            self._hidden = torch.zeros(
                MAX_BATCH_TOKENS, identity.hidden_size, dtype=dtype_of(identity)
            )
            self._ids = torch.zeros(MAX_BATCH_TOKENS, identity.top_k, dtype=torch.int32)
            self._weights = torch.zeros(MAX_BATCH_TOKENS, identity.top_k, dtype=torch.float32)
        self._graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}
        self._started = 0
        self._in_flight: deque[tuple[int, list[Request]]] = deque()

    def _launch(self, layer: int, tokens: int) -> None:
        size, top_k = self._identity.hidden_size, self._identity.top_k
        block = triton.next_power_of_2(size)
        hidden, ids, weights = self._hidden[:tokens], self._ids[:tokens], self._weights[:tokens]
        _fetch[(1,)](self._tables, self._table, self._completed)
        first, count, block_k = (
            self._experts.start,
            len(self._experts),
            triton.next_power_of_2(top_k),
        )
        _gather_routing[(triton.cdiv(tokens, ROUTING_TOKENS.value),)](
            self._table, ids, weights, self._load, tokens, top_k, first, count, block_k
        )
        _gather_rows[(tokens,)](self._table, hidden, ids, size, top_k, count, block, block_k)
        answers = self._layers[layer](hidden, ids, weights).contiguous()
        _scatter[(tokens,)](self._table, answers, size, block)
        _announce[(1,)](self._table, self._completed, self._completed_on_host, num_warps=1)

    def warm_up(self) -> None:
        """Compile every kernel and size every workspace, on empty batches."""
        sizes = [(0, tokens) for tokens in (MAX_BATCH_TOKENS, *BUCKETS)]
        for layer, tokens in sizes + [(layer, 1) for layer in range(len(self._layers))]:
            self._started += 1
            self._launch(layer, tokens)
        torch.cuda.synchronize()

    def capture(self) -> None:
        """Call after `warm_up`."""
        pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(torch.cuda.Stream()):
            for tokens in reversed(BUCKETS):
                for layer in range(len(self._layers)):
                    graph = self._graphs[layer, tokens] = torch.cuda.CUDAGraph()
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    self._launch(layer, tokens)
                    graph.capture_end()
        torch.cuda.synchronize()

    def start(self, batch: list[Request]) -> None:
        self._started += 1
        table, tokens = [], 0
        for request in batch:
            hidden, ids, weights, answer = request.rows
            table.append(
                (
                    self._started, tokens, tokens + request.tokens, hidden.data_ptr(),
                    ids.data_ptr(), weights.data_ptr(), answer.data_ptr(),
                    *(request.signal or NO_SIGNAL),
                )
            )  # fmt: skip
            request.signalled = True
            tokens += request.tokens
        self._tables_on_host[self._started % IN_FLIGHT, : len(table), : len(table[0])] = table
        layer = batch[0].layer
        if tokens <= BUCKETS[-1] and self._graphs:
            self._graphs[layer, BUCKETS[bisect.bisect_left(BUCKETS, tokens)]].replay()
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
        return dict(zip(map(str, self._experts), self._load.tolist(), strict=True))

    @property
    def has_room(self) -> bool:
        return len(self._in_flight) < IN_FLIGHT

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)
