"""Runs a batch of requests through one layer's experts."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from afdserve.backends import backend_of
from afdserve.config import MAX_LANE_TOKENS
from afdserve.exchange.lane.remote import Request
from afdserve.experts.bank import ExpertBank, ExpertLayer, as_bank
from afdserve.placement import entry

MAX_BATCH_TOKENS = MAX_LANE_TOKENS
IN_FLIGHT = 2
"""One batch computes while the next arrives; deciding any earlier would merge fewer requests."""


class Executor(ABC):
    """Called by the FFN rank's loop alone. It gives batches back in the order of their starts."""

    takes_fp8_rows = False
    """Whether every layer would quantise its rows as dispatch can."""

    def __init__(self, layers: Sequence[ExpertLayer], experts: Sequence[int]) -> None:
        self.banks = list(map(as_bank, layers))
        self.experts = tuple(experts)
        """The model's experts that each bank holds, in order."""

    @abstractmethod
    def start(self, batch: list[Request]) -> None:
        """Begin computing non-empty requests for one layer. Only called while `has_room`."""

    @abstractmethod
    def finished(self) -> list[Request]:
        """The requests whose answers became complete since the last call."""

    @abstractmethod
    def expert_load(self) -> dict[str, int]:
        """The tokens sent to each expert so far, over all layers. Any thread may ask."""

    @property
    def has_room(self) -> bool:
        return True

    @property
    def busy(self) -> bool:
        """Whether a device is at work, so that `finished` must be polled."""
        return False


class Queue(ctypes.Structure):
    """How compiled code starts a batch on a device."""

    _fields_ = (
        # IN_FLIGHT tables of int64 [MAX_BATCH_REQUESTS, columns], which batches use in turn. A
        # request's row has its start and stop in the batch, where its `rows` lie, and the
        # executor's `constants`. The rest is 0.
        ("tables", ctypes.c_void_p),
        ("done", ctypes.c_void_p),  # int64 for each table: the host clears it, the device sets it.
        ("columns", ctypes.c_int64),
        ("launch", ctypes.c_void_p),  # int (graph, stream), which returns 0 if it succeeds.
        ("streams", ctypes.c_void_p * IN_FLIGHT),
        ("graphs", ctypes.POINTER(ctypes.c_void_p)),  # [layers, bucket_count, IN_FLIGHT]
        ("buckets", ctypes.POINTER(ctypes.c_int64)),  # The most tokens of each graph, ascending.
        ("bucket_count", ctypes.c_int64),
    )


class QueuedExecutor(Executor):
    """One whose device reads each batch from a table, which the compiled loop fills by itself."""

    queue: Queue

    @abstractmethod
    def constants(self, request: Request) -> Sequence[int]:
        """They are the same for all requests of a lane that have the same `rows`."""

    @abstractmethod
    def launch(self, table: int, layer: int, tokens: int) -> None:
        """Begin computing the batch in that table."""


def _joined(batch: list[Request], part: int, device: torch.device) -> torch.Tensor:
    rows = [request.rows[part][: request.tokens].to(device) for request in batch]
    return torch.cat(rows) if rows[1:] else rows[0]


class EagerExecutor(Executor):
    """Computes on the calling thread, with any torch device."""

    def __init__(self, layers: Sequence[ExpertLayer], experts: Sequence[int], device: torch.device):
        super().__init__(layers, experts)
        self._device, self._has_streams = device, backend_of(device).graphs
        self._finished: list[Request] = []
        self._load = np.zeros(len(experts) + 1, dtype=np.int64)
        self._load_tensor = torch.from_numpy(self._load)

    def expert_load(self) -> dict[str, int]:
        return dict(zip(map(str, self.experts), self._load[:-1].tolist(), strict=True))

    def start(self, batch: list[Request]) -> None:
        # Decoding calls this for every layer with cold caches, so each torch operator counts.
        request, bank = batch[0], self.banks[batch[0].layer]
        first = entry(request.lane.context.shard)
        if batch[1:] or not bank.in_place(request.rows, request.tokens, first, self._load_tensor):
            self._gather_and_answer(batch, bank, first)
        if self._has_streams:
            torch.accelerator.current_stream(self._device).synchronize()
        self._finished += batch

    def _gather_and_answer(self, batch: list[Request], bank: ExpertBank, first: int) -> None:
        hidden, picks, weights = (_joined(batch, part, self._device) for part in range(3))
        count = len(self.experts)
        # A copy, so a peer that rewrites its lane cannot change picks once they are checked.
        places = picks.numpy(force=True) - first
        places[(places < 0) | (places > count)] = count
        load = np.bincount(places.ravel(), minlength=count + 1)
        if load[count] < places.size:
            self._load += load
            answers = bank(hidden, torch.from_numpy(places).to(self._device), weights)
        else:
            answers = torch.zeros_like(hidden)
        parts = answers.split([r.tokens for r in batch]) if batch[1:] else [answers]
        for request, answer in zip(batch, parts, strict=True):
            request.rows.answer[: request.tokens] = answer

    def finished(self) -> list[Request]:
        finished, self._finished = self._finished, []
        return finished
