"""Accepts connections for an FFN rank, by TCP and on an abstract Unix socket."""

import contextlib
import resource
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable

from afdserve.config import Endpoint
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.handshake import check_may_listen
from afdserve.logs import log
from afdserve.ports import listen

MAX_UNPROVEN = 64
MAX_CONNECTIONS = 1024
PAUSE_S = 1.0


class Listener:
    """Calls `serve` on a new thread for each connection, and closes it afterwards.

    When too many connections have yet to prove the secret, the oldest is dropped, so that silent
    ones cannot keep a real peer out.
    """

    def __init__(self, endpoint: Endpoint, serve: Callable[[Channel], None]) -> None:
        check_may_listen(endpoint.host)
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._serve = serve
        self._tcp = listen(endpoint, "--afd-port")
        self.endpoint = Endpoint(endpoint.host, self._tcp.getsockname()[1])
        self.local_address = f"afdserve-{secrets.token_hex(16)}"
        self._unix = socket.socket(socket.AF_UNIX)
        self._unix.bind(f"\0{self.local_address}")
        self._unix.listen()
        self._lock = threading.Lock()
        self._channels: set[Channel] = set()
        self._unproven: dict[Channel, None] = {}
        self._closed = False
        self._thread = threading.Thread(target=self._accept, name="afd-listen", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def trust(self, channel: Channel) -> None:
        with self._lock:
            self._unproven.pop(channel, None)

    def _accept(self) -> None:
        sockets = {sock.fileno(): sock for sock in (self._tcp, self._unix)}
        poller = select.poll()
        for fd in sockets:
            poller.register(fd, select.POLLIN)
        while not self._closed:
            for fd, _ in poller.poll(1000):
                try:
                    self._adopt(Channel(sockets[fd].accept()[0]))
                except ConnectionError:
                    pass
                except (OSError, RuntimeError) as error:
                    if not self._closed:
                        log.error("Cannot take a connection (%s). Check `ulimit -n -u`.", error)
                        time.sleep(PAUSE_S)

    def _adopt(self, channel: Channel) -> None:
        with self._lock:
            if len(self._channels) >= MAX_CONNECTIONS:
                channel.close()
                return
            self._channels.add(channel)
            self._unproven[channel] = None
            if len(self._unproven) > MAX_UNPROVEN:
                oldest = next(iter(self._unproven))
                del self._unproven[oldest]
                oldest.shutdown()
        try:
            threading.Thread(target=self._run, args=[channel], name="afd-peer", daemon=True).start()
        except RuntimeError:
            self._forget(channel)
            raise

    def _run(self, channel: Channel) -> None:
        try:
            self._serve(channel)
            channel.flush()
        finally:
            self._forget(channel)

    def _forget(self, channel: Channel) -> None:
        with self._lock:
            self._channels.discard(channel)
            self._unproven.pop(channel, None)
            channel.shutdown()  # Another process may hold a copy of the socket.
            channel.close()

    def close(self) -> None:
        self._closed = True
        for sock in (self._tcp, self._unix):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        if self._thread.is_alive():
            self._thread.join(2.0)
        self._tcp.close()
        self._unix.close()
        with self._lock:
            for channel in self._channels:
                channel.shutdown()
