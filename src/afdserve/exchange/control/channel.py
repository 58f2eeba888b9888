"""Length-prefixed messages over a stream socket, with file descriptors on a Unix one.

A message may be followed by raw rows, which go from and to the lanes' memory with no other copy.
Their length is never sent: the receiver works it out from the message, once it has checked that.
"""

import array
import contextlib
import os
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from afdserve.errors import ProtocolError, Refused
from afdserve.exchange.control.fields import Message
from afdserve.exchange.control.messages import Refusal, decode, encode

MAX_MESSAGE_BYTES = 4 << 20
MAX_GREETING_BYTES = 64 << 10
MAX_DESCRIPTORS = 8
MAX_BACKLOG = 1024
"""Messages. A peer that follows the protocol leaves only a few unread."""
SEND_TIMEOUT_S = 10
READ_BYTES = 16 << 10
"""Rows that are read along with their message must be copied again, so it is small."""
ROW_ALIGNMENT = 64
"""Copying into a socket can be several times slower if it shifts rows within cache lines."""
MAX_PARTS = os.sysconf("SC_IOV_MAX")

_LENGTH = struct.Struct("<I")
_RIGHTS_BYTES = socket.CMSG_LEN(MAX_DESCRIPTORS * struct.calcsize("i"))
M = TypeVar("M", bound=Message)


def padding_after(length: int) -> int:
    """The bytes between a message of this length and its rows."""
    return -(_LENGTH.size + length) % ROW_ALIGNMENT


def frame(message: Message, has_rows: bool) -> bytes:
    body = encode(message)
    return _LENGTH.pack(len(body)) + body + bytes(padding_after(len(body)) * has_rows)


def _no_rows(message: Message) -> list[memoryview]:
    return []


def _after(parts: list[memoryview], count: int) -> list[memoryview]:
    """What is left of `parts` without their first `count` bytes."""
    for at, part in enumerate(parts):
        if count < len(part):
            return [part[count:], *parts[at + 1 :]]
        count -= len(part)
    return []


class Channel:
    """Any thread may send or shut down; one thread at a time receives, and it closes."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.limit = MAX_GREETING_BYTES
        """The longest message accepted. The handshake raises it once the peer is known."""
        self.room_for: Callable[[Message], list[memoryview]] = _no_rows
        """Checks a message, and gives the bytes that the rows after it fill."""
        self.unread = bytearray()
        """What the socket has given beyond the last message."""
        self._arriving: Message | None = None
        self._room: list[memoryview] = []
        self._descriptors: list[int] = []
        self._sending = threading.Lock()
        self._drained = threading.Condition(self._sending)
        self._backlog: deque[list[memoryview]] = deque()
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)
        # With a timeout of Python's, even a send that must not wait would. This one bounds connect.
        sock.settimeout(None)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("2l", SEND_TIMEOUT_S, 0))
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def is_closed(self) -> bool:
        """Once it is, no more rows arrive."""
        return self.socket.fileno() < 0

    def send(
        self, message: Message, descriptors: Sequence[int] = (), rows: Sequence[memoryview] = ()
    ) -> None:
        """Never waits for the peer. What the socket cannot take now, a thread sends later."""
        parts = [memoryview(frame(message, bool(rows))), *rows]
        rights = []
        if descriptors:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        with self._sending:
            if not self._backlog:
                try:
                    sent = self.socket.sendmsg(parts[:MAX_PARTS], rights, socket.MSG_DONTWAIT)
                    parts, rights = _after(parts, sent), []
                except BlockingIOError:
                    pass
                if not parts:
                    return
            if rights or len(self._backlog) >= MAX_BACKLOG:
                raise ConnectionError("the peer does not read what it is sent")
            if not self._backlog:
                threading.Thread(target=self._send_backlog, name="afd-send", daemon=True).start()
            self._backlog.append(parts)

    def _send_backlog(self) -> None:
        """It ends with the connection, which the side that waits for a heartbeat gives up."""
        with self._sending:
            parts = self._backlog[0]
        while True:
            try:
                parts = _after(parts, self.socket.sendmsg(parts[:MAX_PARTS]))
            except BlockingIOError:
                continue
            except OSError:
                self.shutdown()
                parts = []
            if not parts:
                with self._sending:
                    self._backlog.popleft()
                    if not self._backlog:
                        self._drained.notify_all()
                        return
                    parts = self._backlog[0]

    def flush(self, timeout: float = SEND_TIMEOUT_S) -> bool:
        """Whether the socket takes all that was sent within `timeout` seconds."""
        with self._sending:
            return self._drained.wait_for(lambda: not self._backlog, timeout)

    def receive(self, timeout: float) -> Message | None:
        """The next message, or None unless it and its rows arrive within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while (message := self._buffered()) is None:
            if not self._poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                return None
            if not self._read():
                raise ConnectionResetError("the peer closed the connection")
        if isinstance(message, Refusal):
            raise Refused(message.reason)
        return message

    def _read(self) -> int:
        if self._room:
            count = self.socket.recvmsg_into(self._room[:MAX_PARTS])[0]
            self._room = _after(self._room, count)
            return count
        data, rights, _, _ = self.socket.recvmsg(READ_BYTES, _RIGHTS_BYTES, socket.MSG_CMSG_CLOEXEC)
        for _, _, numbers in rights:
            self._descriptors += array.array("i", numbers)
        if len(self._descriptors) > MAX_DESCRIPTORS:
            raise ProtocolError(f"more than {MAX_DESCRIPTORS} file descriptors")
        self.unread += data
        return len(data)

    def _buffered(self) -> Message | None:
        if self._arriving is None:
            self._decode()
        if self._room:
            return None
        message, self._arriving = self._arriving, None
        return message

    def _decode(self) -> None:
        if len(self.unread) < _LENGTH.size:
            return
        (length,) = _LENGTH.unpack_from(self.unread)
        if length > self.limit:
            raise ProtocolError(f"a message of {length} bytes is over the limit, {self.limit}")
        end = _LENGTH.size + length
        if len(self.unread) < end:
            return
        message = decode(self.unread[_LENGTH.size : end])
        if room := self.room_for(message):
            room = [memoryview(bytearray(padding_after(length))), *room]
        while room and end < len(self.unread):
            count = min(len(room[0]), len(self.unread) - end)
            room[0][:count] = self.unread[end : end + count]
            room, end = _after(room, count), end + count
        del self.unread[:end]
        self._arriving, self._room = message, room

    def expect(self, kind: type[M], timeout: float) -> M:
        message = self.receive(timeout)
        if message is None:
            raise TimeoutError(f"no answer within {timeout:g} s")
        if not isinstance(message, kind):
            raise ProtocolError(f"expected {kind.__name__}, got {type(message).__name__}")
        return message

    def descriptors(self, count: int) -> list[int]:
        """Those that came with the last message. They stay open until `close_descriptors`."""
        if len(self._descriptors) < count:
            raise ProtocolError(
                f"expected {count} file descriptors, got {len(self._descriptors)}. The receiver "
                "may be at its limit, which `ulimit -n` raises"
            )
        return self._descriptors[-count:]

    def close_descriptors(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def shutdown(self) -> None:
        """End the connection, waking the thread that receives."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """What is still in the backlog is lost."""
        with self._sending:
            if self._backlog:
                self.shutdown()
                self._drained.wait_for(lambda: not self._backlog)
            self.socket.close()
        self.room_for, self._room = _no_rows, []
        self.close_descriptors()
