"""A GPU's executor whose device is a thread, which knows only what the tables tell it."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor

import torch

from afdserve.experts.cuda.batch import COLUMNS, ROWS
from afdserve.ffn.cuda_executor import CudaExecutor
from afdserve.ffn.executor import IN_FLIGHT
from afdserve.placement import shard_experts
from tests import toy

BUCKETS = (4, 16)
Launch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


def tensor_at(address, dtype, *shape):
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype).view(shape)


class StandInDevice(CudaExecutor):
    def __init__(self, rank, before, streams=1):
        held = shard_experts(rank.shard, rank.shards, toy.EXPERTS)
        layers = [toy.dense_layer(toy.weights(layer, held)) for layer in range(toy.LAYERS)]
        super().__init__(layers, held, toy.IDENTITY, toy.CPU)
        self.stream, self._before = ThreadPoolExecutor(streams), before
        self.launched_from_python = 0
        keys = itertools.product(range(toy.LAYERS), BUCKETS, range(IN_FLIGHT))
        graphs = [layer << 16 | tokens << 8 | table for layer, tokens, table in keys]
        self._replay = Launch(lambda x, _: self._enqueue(x & 0xFF, x >> 16, x >> 8 & 0xFF))
        queue = self.queue
        queue.launch, queue.bucket_count = ctypes.cast(self._replay, ctypes.c_void_p), len(BUCKETS)
        queue.graphs = (ctypes.c_void_p * len(graphs))(*graphs)
        queue.buckets = (ctypes.c_int64 * len(BUCKETS))(*BUCKETS)

    def _launch(self, table, layer, tokens):
        self.launched_from_python += 1
        self._enqueue(table, layer, tokens)

    def _enqueue(self, table, layer, tokens):
        self.stream.submit(self._compute, table, layer, tokens)
        return 0

    @torch.inference_mode()
    def _compute(self, table, layer, most):
        self._before()
        done, end = tensor_at(self.queue.done, torch.int64, IN_FLIGHT), 0
        tables = tensor_at(self.queue.tables, torch.int64, IN_FLIGHT, ROWS.value, COLUMNS.value)
        for row in tables[table].tolist():
            start, stop, hidden, picks, weights, answer, _, first = row[:8]
            if stop:
                assert start == end and (end := stop) <= most
                wide, narrow = (stop - start, toy.HIDDEN), (stop - start, toy.TOP_K)
                tensor_at(answer, torch.float32, *wide)[:] = self.banks[layer](
                    tensor_at(hidden, torch.float32, *wide),
                    tensor_at(picks, torch.int32, *narrow) - first,
                    tensor_at(weights, torch.float32, *narrow),
                )
        done[table] = 1
