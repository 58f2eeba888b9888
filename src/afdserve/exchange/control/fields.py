"""The base of all messages, and the bounded types of their fields."""

from typing import Annotated

import msgspec

from afdserve.config import MAX_FFN_RANKS

MAX_LANES_PER_PEER = 2

Index = Annotated[int, msgspec.Meta(ge=0)]
Name = Annotated[str, msgspec.Meta(max_length=256)]
Shard = Annotated[int, msgspec.Meta(ge=0, lt=MAX_FFN_RANKS)]
LaneIndex = Annotated[int, msgspec.Meta(ge=0, lt=MAX_LANES_PER_PEER)]


class Message(msgspec.Struct, tag=True):
    pass


def printable(text: str) -> str:
    """A peer's text, with what could break a line or steer a terminal written as an escape."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
