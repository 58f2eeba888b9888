"""An attention rank's name and status entry, which its front end can read with no FFN rank up.

The ranks of one server take the abstract Unix sockets `afdserve-SERVER-0`, `-1` and so on.
"""

import contextlib
import errno
import itertools
import os
import secrets
import socket
import threading
from collections.abc import Callable
from typing import Any

import msgspec

from afdserve.config import MAX_NAME, AfdConfig
from afdserve.exchange.control.channel import MAX_MESSAGE_BYTES, Channel
from afdserve.exchange.control.handshake import HANDSHAKE_TIMEOUT_S
from afdserve.exchange.control.messages import SERVER_ID, Caller, Heartbeat, Report

UNNAMED = "unnamed"


def own_caller(config: AfdConfig, rank: int) -> Caller:
    server = os.environ.get(SERVER_ID) or secrets.token_hex(8)
    # A model's path, which is the default name, may be long and need not be valid text.
    tenant = (config.tenant or UNNAMED).encode(errors="backslashreplace").decode()[-MAX_NAME:]
    return Caller(rank, socket.gethostname(), os.getpid(), server, tenant, config.async_mode)


def entry_of(caller: Caller, heartbeat: Heartbeat) -> dict[str, Any]:
    return {
        "role": "attention",
        **{name: getattr(caller, name) for name in ("rank", "host", "pid", "server", "tenant")},
        "state": "ready" if heartbeat.ready else "starting",
        "mode": "async" if caller.is_async else "sync",
        "transports": heartbeat.transports,
        **msgspec.structs.asdict(heartbeat.counters),
        "answer_seconds": heartbeat.answer_seconds,
        "uptime_seconds": heartbeat.uptime_seconds,
        "unserved": [msgspec.structs.asdict(shard) for shard in heartbeat.unserved],
    }


def _address(server: str, index: int) -> str:
    return f"\0afdserve-{server}-{index}"


class Reporter:
    """Answers from a thread of its own, so also while a step waits for the experts."""

    def __init__(self, caller: Caller, heartbeat: Callable[[], Heartbeat]) -> None:
        self._caller, self._heartbeat = caller, heartbeat
        self._socket = socket.socket(socket.AF_UNIX)
        for index in itertools.count():
            try:
                self._socket.bind(_address(caller.server, index))
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        self._socket.listen()
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="afd-report", daemon=True).start()

    def _run(self) -> None:
        with self._socket:
            while not self._closed.is_set():
                try:
                    with contextlib.closing(Channel(self._socket.accept()[0])) as channel:
                        channel.send(Report([entry_of(self._caller, self._heartbeat())]))
                except OSError:
                    self._closed.wait(0.1)

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def ask_own_ranks(server: str) -> list[dict[str, Any]]:
    """The entries of a server's ranks on this host. Raises `OSError` if one does not answer."""
    entries: list[dict[str, Any]] = []
    while True:
        with contextlib.closing(Channel(socket.socket(socket.AF_UNIX))) as channel:
            channel.limit = MAX_MESSAGE_BYTES
            try:
                channel.socket.connect(_address(server, len(entries)))
                entries.append(channel.expect(Report, HANDSHAKE_TIMEOUT_S).ranks[0])
            except ConnectionRefusedError:
                return entries
