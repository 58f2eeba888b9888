"""Listening on a TCP port, with errors that say what to change."""

import errno
import socket

from afdserve.config import Endpoint
from afdserve.errors import ConfigError


def listen(endpoint: Endpoint, flag: str) -> socket.socket:
    """`flag` is the option that moves the port."""
    family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
    try:
        return socket.create_server(endpoint, family=family, backlog=256)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {endpoint.port} on {endpoint.host} is in use. Stop what holds it, or "
                f"choose another with {flag}."
            ) from None
        raise ConfigError(
            f"Cannot listen on {endpoint} ({error.strerror}). Use an address of this host."
        ) from None


def check_free(endpoint: Endpoint, flag: str) -> None:
    listen(endpoint, flag).close()
