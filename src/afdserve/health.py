"""A `/health` route for probes."""

import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from afdserve.config import Endpoint
from afdserve.ports import listen


def serve_health(endpoint: Endpoint, flag: str, healthy: Callable[[], bool]) -> ThreadingHTTPServer:
    """Answer 200 while `healthy()` and 503 otherwise, from a background thread."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if self.path.split("?")[0] != "/health":
                status = HTTPStatus.NOT_FOUND
            else:
                status = HTTPStatus.OK if healthy() else HTTPStatus.SERVICE_UNAVAILABLE
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            pass

    server = ThreadingHTTPServer(endpoint, Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listen(endpoint, flag)
    threading.Thread(target=server.serve_forever, name="afd-health", daemon=True).start()
    return server
