"""Environment variables that are on or off."""

import os

from afdserve.errors import ConfigError


def is_on(variable: str) -> bool:
    if (given := os.environ.get(variable, "")) not in ("", "0", "1"):
        raise ConfigError(f"{variable} is {given!r}. Set it to 1 or 0, or unset it.")
    return given == "1"
