"""Length-prefixed messages over a stream socket, with file descriptors on a Unix one."""

import contextlib
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Sequence
from typing import TypeVar

from afdserve.errors import ProtocolError, Refused
from afdserve.exchange.control.fields import Message
from afdserve.exchange.control.messages import Refusal, decode, encode

MAX_MESSAGE_BYTES = 4 << 20
MAX_GREETING_BYTES = 64 << 10
MAX_DESCRIPTORS = 8
SEND_TIMEOUT_S = 10.0

_LENGTH = struct.Struct("<I")
M = TypeVar("M", bound=Message)


class Channel:
    """Any thread may send or shut down; one thread at a time receives, and it closes."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.limit = MAX_GREETING_BYTES
        """The longest message accepted. The handshake raises it once the peer is known."""
        self._buffer = bytearray()
        self._descriptors: list[int] = []
        self._sending = threading.Lock()
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)
        sock.settimeout(SEND_TIMEOUT_S)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        body = encode(message)
        frame = _LENGTH.pack(len(body)) + body
        with self._sending:
            sent = socket.send_fds(self.socket, [frame], descriptors) if descriptors else 0
            if sent < len(frame):
                self.socket.sendall(frame[sent:])

    def receive(self, timeout: float) -> Message | None:
        """The next message, or None if no whole one arrives within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while (message := self._buffered()) is None:
            if not self._poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                return None
            data, descriptors, _, _ = socket.recv_fds(
                self.socket, 1 << 16, MAX_DESCRIPTORS, socket.MSG_CMSG_CLOEXEC
            )
            self._descriptors += descriptors
            if len(self._descriptors) > MAX_DESCRIPTORS:
                raise ProtocolError(f"more than {MAX_DESCRIPTORS} file descriptors")
            if not data:
                raise ConnectionResetError("the peer closed the connection")
            self._buffer += data
        if isinstance(message, Refusal):
            raise Refused(message.reason)
        return message

    def expect(self, kind: type[M], timeout: float) -> M:
        message = self.receive(timeout)
        if message is None:
            raise TimeoutError(f"no answer within {timeout:g} s")
        if not isinstance(message, kind):
            raise ProtocolError(f"expected {kind.__name__}, got {type(message).__name__}")
        return message

    def descriptors(self, count: int) -> list[int]:
        """Those that came with the last message. They stay open until the channel closes."""
        if len(self._descriptors) < count:
            raise ProtocolError(f"expected {count} file descriptors, got {len(self._descriptors)}")
        return self._descriptors[-count:]

    def _buffered(self) -> Message | None:
        if len(self._buffer) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(self._buffer)
        if length > self.limit:
            raise ProtocolError(f"a message of {length} bytes is over the limit, {self.limit}")
        end = _LENGTH.size + length
        if len(self._buffer) < end:
            return None
        body = self._buffer[_LENGTH.size : end]
        del self._buffer[:end]
        return decode(body)

    def shutdown(self) -> None:
        """End the connection, waking the thread that receives."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())
