"""Finding TCP ports and listening on them, with errors that say what to change."""

import contextlib
import errno
import random
import socket
from collections.abc import Iterator

from afdserve.config import DEFAULT_HOST, MAX_FFN_RANKS, Endpoint
from afdserve.errors import ConfigError

BLOCK = MAX_FFN_RANKS + 3
"""A port that marks the block as taken, two for HTTP, and one for each FFN rank."""
BLOCK_STARTS = range(10_000, 29_000, BLOCK)
"""Below the ports that Linux hands out by itself, and below vLLM's defaults."""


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
        denied = error.errno == errno.EACCES
        fix = f"Choose a port above 1023 with {flag}" if denied else "Use an address of this host"
        raise ConfigError(f"Cannot listen on {endpoint} ({error.strerror}). {fix}.") from None


def check_free(endpoint: Endpoint, flag: str) -> None:
    listen(endpoint, flag).close()


@contextlib.contextmanager
def reserve_ports(count: int = 1) -> Iterator[int]:
    """The first of `count` consecutive free loopback ports. No other caller gets them meanwhile."""
    if not 0 < count < BLOCK:
        raise ConfigError(f"Cannot reserve {count} ports at once. Ask for 1 to {BLOCK - 1}.")
    for start in random.SystemRandom().sample(BLOCK_STARTS, len(BLOCK_STARTS)):
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(listen(Endpoint(DEFAULT_HOST, start), ""))
                for port in range(start + 1, start + 1 + count):
                    check_free(Endpoint(DEFAULT_HOST, port), "")
            except ConfigError:
                continue
            yield start + 1
            return
    raise ConfigError(
        f"No block of ports from {BLOCK_STARTS[0]} to {BLOCK_STARTS[-1] + BLOCK} is free on "
        f"{DEFAULT_HOST}. Stop what holds them."
    )


def free_ports(count: int = 1) -> int:
    """The first of `count` consecutive loopback ports that are free now."""
    with reserve_ports(count) as first:
        return first
