"""Parsers for the values of command-line flags."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import TypeVar

from afdserve.config import parse_host

T = TypeVar("T")


def whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise ArgumentTypeError(f"{text!r} is not a number from {least} to {most}")
        return int(text)

    return parse


port = whole(1, 65535)


def host(text: str) -> str:
    try:
        return parse_host(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a host name or an address") from None


def one_of(*names: str, **aliases: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        name = text.strip().lower()
        if name not in names and name not in aliases:
            raise ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
        return aliases.get(name, name)

    return parse


def list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [parse(item) for item in text.split(",")]
