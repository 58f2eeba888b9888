"""Failures that are shown to users as one line, which names the cause and the fix."""

import sys

ERROR_PREFIX = "afd: error: "


class AfdError(RuntimeError):
    """Base of every failure that needs no traceback."""


class ConfigError(AfdError):
    """The settings, the model or the machine cannot work as asked."""


class Refused(AfdError):
    """The two sides of a connection disagree, and trying again will not help."""


class ProtocolError(AfdError):
    """A peer sent something malformed or beyond a limit."""


class ExchangeError(AfdError):
    """A request to the experts cannot be answered."""


def report(error: AfdError) -> int:
    """Print the error's line, and return the exit status that goes with it."""
    print(f"{ERROR_PREFIX}{error}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, ConfigError) else 1
