"""The HTTP side of FFN ranks: `/health` for probes, and `/metrics` for Prometheus."""

import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from afdserve.config import Endpoint
from afdserve.monitor.metrics import Scrape, ffn_metrics
from afdserve.monitor.status import Status
from afdserve.ports import listen


def serve_health(
    endpoint: Endpoint, flag: str, status: Callable[[], Status]
) -> ThreadingHTTPServer:
    """Answer from a background thread. `/health` is 200 while every FFN rank is ready, else 503."""
    registry = CollectorRegistry()
    registry.register(Scrape(lambda: ffn_metrics(status())))

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            path, code, body = self.path.split("?")[0], HTTPStatus.OK, b""
            if path == "/metrics":
                body = generate_latest(registry)
            elif path != "/health":
                code = HTTPStatus.NOT_FOUND
            elif any(entry["state"] != "ready" for entry in status().of("ffn")):
                code = HTTPStatus.SERVICE_UNAVAILABLE
            self.send_response(code)
            self.send_header("Content-Type", CONTENT_TYPE_LATEST)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    server = ThreadingHTTPServer(endpoint, Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listen(endpoint, flag)
    threading.Thread(target=server.serve_forever, name="afd-health", daemon=True).start()
    return server
