"""Serves a `network` link's requests on an FFN rank with no Python for each.

The link's thread stays in C, which `compiled_link.c` has. It does with each lane's copy what an
attention rank does with a `local` lane: it fills it, publishes the request, and waits for the
stamp. Any other frame comes back here, and so does a request that must be refused.
"""

import ctypes
import functools
import math
import os
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from afdserve.backends.compiler import NATIVE, load
from afdserve.errors import AfdError, ProtocolError
from afdserve.exchange.control import channel as frames
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.fields import Message
from afdserve.exchange.control.lane_messages import Answered, Dispatch
from afdserve.exchange.lane import layout
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.remote import Words
from afdserve.exchange.transports.network.copied_lane import CopiedLane, Fp8Lane
from afdserve.exchange.transports.network.fp8 import packed_row_bytes

CONSTANTS = {
    "READ_BYTES": frames.READ_BYTES,
    "ROW_ALIGNMENT": frames.ROW_ALIGNMENT,
    "SEQUENCE_MASK": f"{layout.SEQUENCE_MASK}LL",
    "SEQUENCE_SHIFT": layout.SEQUENCE_SHIFT,
    "TOKEN_BITS": layout.TOKEN_BITS,
}
FLAGS = ("-O3", NATIVE, "-fno-trapping-math", *(f"-D{k}={v}" for k, v in CONSTANTS.items()))
DTYPES = ("float32", "bfloat16", "float16")
"""In the order of `Dtype` in fp8.c."""
SILENT, OTHER_FRAME = 0, 1
MOST_PATIENCE_MS = 2**31 - 1


def _fields(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names]


class _Lane(ctypes.Structure):
    _fields_ = _fields(
        "request", "stamp", "picks", "weights", "rows", "answer", "answered", "answered_bytes",
        "capacity", "owed",
    )  # fmt: skip


class Packing(ctypes.Structure):
    _fields_ = _fields("values", "dtype", "packed_bytes")

    @classmethod
    def of(cls, hidden_size: int, dtype: str) -> Self:
        return cls(hidden_size, DTYPES.index(dtype), packed_row_bytes(hidden_size))


class _Link(ctypes.Structure):
    _fields_ = (
        *_fields(
            "socket", "bell", "loop_bell", "limit", "layers", "routing_bytes", "row_bytes",
            "answer_bytes", "count", "lanes", "buffer", "buffered", "filling", "sending", "word",
            "filled", "sent",
        ),
        ("packing", Packing),
    )  # fmt: skip


@functools.cache
def library() -> ctypes.CDLL:
    """Raises BuildError if it cannot be built."""
    return load(Path(__file__).with_suffix(".c"), FLAGS)


class CompiledLink:
    def __init__(self, channel: Channel, lanes: Sequence[CopiedLane]) -> None:
        """Makes the lanes mapped ones. Only `receive` may read the channel from here on."""
        first, context = lanes[0], lanes[0].context
        self._carry, self._channel, self._lanes = library().carry, channel, lanes
        self._bell, self._held = Doorbell(), deque[Message | None]()
        # Pages that no frame has reached take no memory.
        self._buffer = np.empty(channel.limit + 2 * frames.READ_BYTES, np.uint8)
        self._answered = [
            np.frombuffer(frames.frame(Answered(lane.number), lane.on_socket), np.uint8)
            for lane in lanes
        ]
        self._shared = (_Lane * len(lanes))(*map(self._map, lanes, self._answered))
        sizes = (first.row_bytes, first.answer_bytes) if first.on_socket else (0, 0)
        self._link = _Link(
            channel.socket.fileno(), self._bell.fd, context.doorbell.fd, channel.limit,
            len(context.identity.layers), layout.routing_bytes(context.identity), *sizes,
            len(lanes), ctypes.addressof(self._shared), self._buffer.ctypes.data,
        )  # fmt: skip
        if isinstance(first, Fp8Lane):
            self._link.packing = Packing.of(context.identity.hidden_size, context.identity.dtype)

    def _map(self, lane: CopiedLane, answered: np.ndarray) -> _Lane:
        lane.copy.route[False][0] = 0
        words = Words.of(lane.copy, 0, 0, self._bell.fd)
        # Beside a GPU the loop has a core to itself, and waking it would pass through Python.
        lane.mapped, lane.polled = (words, lane.rows), lane.context.backend.graphs
        tensors = *lane.routing, lane.incoming, lane.outgoing
        return _Lane(
            words.request, words.stamp, *(x.data_ptr() for x in tensors), answered.ctypes.data,
            len(answered), lane.capacity,
        )  # fmt: skip

    def receive(self, timeout: float) -> Message | None:
        """The next message that is no request, or None once nothing has moved for `timeout`.

        The caller may reply to it, so it is held back while an answer is half sent.
        """
        channel, link = self._channel, self._link
        patience_ms = min(math.ceil(1e3 * timeout), MOST_PATIENCE_MS)
        while link.sending or not self._held:
            if len(self._held) > frames.MAX_BACKLOG or not channel.flush(timeout):
                raise ConnectionError("the peer does not read what it is sent")
            self._buffer[: len(channel.unread)], link.buffered = channel.unread, len(channel.unread)
            outcome = self._carry(ctypes.byref(link), patience_ms, bool(self._held))
            if outcome < 0:
                raise OSError(-outcome, os.strerror(-outcome))
            channel.unread[:] = self._buffer[: link.buffered].data
            if outcome == SILENT:
                return None
            if outcome == OTHER_FRAME:
                self._held.append(self._read_other())
        return self._held.popleft()

    def _read_other(self) -> Message | None:
        self._channel.room_for = self._refuse
        try:
            return self._channel.receive(0)
        except AfdError:
            if self._link.sending:  # The peer would take our refusal for more of its rows.
                self._channel.shutdown()
            raise

    def _refuse(self, message: Message) -> list[memoryview]:
        """Says why C would not take a request. The session deals with one for no lane."""
        if isinstance(message, Dispatch) and message.lane < len(self._lanes):
            lane = self._lanes[message.lane]
            lane.is_busy = bool(self._shared[message.lane].owed)
            lane.room(message)
            raise ProtocolError("a request is not encoded as afdserve encodes it")
        return []

    def flush(self, deadline: float) -> None:
        """Wait until the answers that are complete have left. Any thread may."""
        for lane, shared in zip(self._lanes, self._shared, strict=True):
            while 0 != shared.owed == lane.copy.stamp[0] and not self._channel.is_closed:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.001)
