"""The C files beside this one, built on first use, and the layouts that they share with Python."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_double, c_int, c_int64, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch

from afdserve.backends.compiler import load
from afdserve.exchange.control.messages import BATCH_TOKEN_BOUNDS
from afdserve.exchange.lane import layout
from afdserve.experts import MAX_BATCH_REQUESTS
from afdserve.ffn import scheduler
from afdserve.ffn.counters import WaitCounters
from afdserve.ffn.executor import IN_FLIGHT

MOST_CELLS = 14
CONSTANTS = {
    "ACTIVE_FOR_WAITS": scheduler.ACTIVE_FOR_WAITS,
    "BATCH_TOKEN_BOUNDS": ",".join(map(str, BATCH_TOKEN_BOUNDS)),
    "CATCH_UP_BATCHES": scheduler.CATCH_UP_BATCHES,
    "IN_FLIGHT": IN_FLIGHT,
    "LONG_TIMES": scheduler.LONG_TIMES,
    "MAX_BATCH_REQUESTS": MAX_BATCH_REQUESTS,
    "MOST_CELLS": MOST_CELLS,
    "LAYER_BITS": layout.LAYER_BITS,
    "SPLIT_SHIFT": layout.SPLIT_SHIFT,
    "TOKEN_BITS": layout.TOKEN_BITS,
    "WAKE_VALUES": layout.WAKE_VALUES,
}
SOURCE = Path(__file__).with_name("loop.c")
# A fused multiply-add would round a deadline otherwise than Python does.
FLAGS = ("-O2", "-ffp-contract=off", "-D_GNU_SOURCE", *(f"-D{k}={v}" for k, v in CONSTANTS.items()))


class Policy(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("layers", "max_tokens", "piece_tokens")),
        *((name, c_double) for name in ("wait_s", "decoding_for_s")),
        ("counters", POINTER(WaitCounters)),
    )

    @classmethod
    def of(cls, policy: scheduler.Policy, counters: WaitCounters) -> Self:
        rest = {"decoding_for_s": scheduler.DECODING_FOR_S, "counters": ctypes.pointer(counters)}
        return cls(**policy._asdict(), **rest)


class Part(ctypes.Structure):
    _fields_ = (("lane", c_void_p), ("start", c_int64), ("tokens", c_int64))


class Batch(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("layer", "tokens", "count", "of_pieces")),
        ("parts", Part * MAX_BATCH_REQUESTS),
    )


class Words(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int64)
        for name in ("request", "whole_route", "split_route", "stamp", "wake", "slot", "doorbell")
    )


class Place(ctypes.Structure):
    _fields_ = (("cells", c_int64 * MOST_CELLS), ("strides", c_int64 * MOST_CELLS))

    @classmethod
    def of(cls, rows: Sequence[torch.Tensor], constants: Sequence[int] = ()) -> Self:
        cells = (*(part.data_ptr() for part in rows), *constants)
        return cls(cells, tuple(part.stride(0) * part.itemsize for part in rows))


class Status(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("started", "in_flight", "was_active", "due")),
        ("progress_at", c_double),
    )


SIGNATURES: dict[str, tuple[Any, ...]] = {
    "loop_open": (c_void_p, *[c_void_p] * 4),
    "loop_close": (None, c_void_p),
    "loop_add": (c_void_p, *[c_void_p] * 5, *[c_int64] * 3, c_bool),
    "loop_forget": (None, c_void_p, c_void_p),
    "loop_admit": (None, *[c_void_p] * 3, c_int64, c_int64),
    "loop_pop_due": (c_void_p, c_void_p),
    "loop_collect": (None, c_void_p),
    "loop_finish": (None, c_void_p, c_int64),
    "loop_serve": (c_void_p, c_void_p, c_double, c_bool, c_int),
    "scheduler_patience": (c_double, c_void_p, c_double),
    "batch_gather": (c_bool, c_void_p, c_void_p, c_int64),
    "batch_scatter": (None, c_void_p, c_void_p, c_int64),
}
"""The result's type, then the arguments'."""
LONG_CALLS = ("loop_serve", "batch_gather", "batch_scatter")
"""The others keep the GIL, since taking it back can cost far more than they do."""


@functools.cache
def library() -> SimpleNamespace:
    """Raises BuildError if it cannot be built."""
    opened = load(SOURCE, FLAGS)
    functions = SimpleNamespace()
    for name, types in SIGNATURES.items():
        prototype = ctypes.CFUNCTYPE if name in LONG_CALLS else ctypes.PYFUNCTYPE
        setattr(functions, name, prototype(*types)((name, opened)))
    return functions
