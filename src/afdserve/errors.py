"""Failures that are shown to users as one line, which names the cause and the fix."""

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
