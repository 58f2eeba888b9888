"""What a loop counts. The compiled loop writes the same memory, so the C has these layouts too."""

import ctypes
from ctypes import c_double, c_int64
from typing import Any

from afdserve.exchange.control.messages import BATCH_TOKEN_BOUNDS


class Counters(ctypes.Structure):
    def report(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name, *_ in self._fields_}
        return {name: list(x) if isinstance(x, ctypes.Array) else x for name, x in values.items()}


class WorkCounters(Counters):
    _fields_ = (
        ("requests", c_int64),
        ("batches", c_int64),
        ("tokens", c_int64),
        # How many batches fell into each bucket of BATCH_TOKEN_BOUNDS.
        ("batch_sizes", c_int64 * len(BATCH_TOKEN_BOUNDS)),
        ("compute_seconds", c_double),
        # Summed over requests, from when each was seen until it was answered.
        ("answer_seconds", c_double),
        # Summed over requests within a step, from a lane's answer until its next request.
        ("attention_seconds", c_double),
    )


class WaitCounters(Counters):
    _fields_ = (
        ("waits", c_int64),  # Batches that were held back for another lane.
        ("wait_timeouts", c_int64),  # Those of them that went without it.
        ("wait_seconds", c_double),
    )


class Usage(Counters):
    """Of one tenant."""

    _fields_ = (
        ("lanes", c_int64),
        ("requests", c_int64),
        ("tokens", c_int64),
        ("compute_seconds", c_double),  # Its share, by tokens, of each batch's time.
        ("answer_seconds", c_double),
    )
