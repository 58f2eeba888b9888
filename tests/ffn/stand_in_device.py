"""A GPU's executor whose device is a thread, which knows only what the tables tell it."""

import ctypes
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
    def __init__(self, rank, before):
        held = shard_experts(rank.shard, rank.shards, toy.EXPERTS)
        layers = [toy.dense_layer(toy.weights(layer, held)) for layer in range(toy.LAYERS)]
        super().__init__(layers, held, toy.IDENTITY, toy.CPU)
        self.stream, self._before = ThreadPoolExecutor(1), before
        self.launched_from_python = 0
        graphs = [layer << 16 | tokens for layer in range(toy.LAYERS) for tokens in BUCKETS]
        self._replay = Launch(lambda graph, _: self._enqueue(graph >> 16, graph & 0xFFFF))
        queue = self.queue
        queue.launch, queue.bucket_count = ctypes.cast(self._replay, ctypes.c_void_p), len(BUCKETS)
        queue.graphs = (ctypes.c_void_p * len(graphs))(*graphs)
        queue.buckets = (ctypes.c_int64 * len(BUCKETS))(*BUCKETS)

    def _launch(self, layer, tokens):
        self.launched_from_python += 1
        self._enqueue(layer, tokens)

    def _enqueue(self, layer, tokens):
        self.stream.submit(self._compute, layer, tokens)
        return 0

    @torch.inference_mode()
    def _compute(self, layer, most):
        self._before()
        completed, end = ctypes.c_int64.from_address(self.queue.completed), 0
        tables = tensor_at(self.queue.tables, torch.int64, IN_FLIGHT, ROWS.value, COLUMNS.value)
        for row in tables[(completed.value + 1) % IN_FLIGHT].tolist():
            start, stop, hidden, picks, weights, answer, _, first = row[:8]
            if stop:
                assert start == end and (end := stop) <= most
                wide, narrow = (stop - start, toy.HIDDEN), (stop - start, toy.TOP_K)
                tensor_at(answer, torch.float32, *wide)[:] = self.banks[layer](
                    tensor_at(hidden, torch.float32, *wide),
                    tensor_at(picks, torch.int32, *narrow) - first,
                    tensor_at(weights, torch.float32, *narrow),
                )
        completed.value += 1
