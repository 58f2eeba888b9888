"""Parsers of one value each, as people write it. They raise ValueError with the reason."""

import difflib
import math
import re
from collections.abc import Callable, Collection
from typing import Annotated, Any

import msgspec

from afdserve.config.settings import ALL_LAYERS, CPU, MAX_NAME, Device, Endpoint, Room


def suggestion(word: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(sorted(known))}."


def _items(value: Any) -> list[str]:
    if isinstance(value, str):
        return [item for item in re.split(r"[,\s]+", value.strip().strip("[]()")) if item]
    values = value if isinstance(value, list | tuple) else [value]
    return [str(item).strip() for item in values]


def parse_indices(value: Any) -> tuple[int, ...]:
    """Read `2`, `"0, 1"`, `"0-3,6"` or a list of those."""
    indices: list[int] = []
    for item in _items(value):
        found = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", item)
        if found is None or int(found[2] or found[1]) < int(found[1]):
            raise ValueError(f"{item!r} is not an index or a range such as 0-3")
        indices += range(int(found[1]), int(found[2] or found[1]) + 1)
    return tuple(indices)


def parse_devices(value: Any) -> tuple[Device, ...]:
    devices: list[Device] = []
    for item in _items(value):
        devices += [CPU] if item.lower() == CPU else parse_indices(item)
    return tuple(devices)


def parse_host(value: Any) -> str:
    host: str = scalar(str, min_length=1)(value)
    try:
        host.encode("idna")
    except UnicodeError:
        raise ValueError(f"{host!r} is not a host name or an address") from None
    return host


def parse_tenant(value: Any) -> str:
    text = str(value) if type(value) is int else value
    name: str = scalar(str, min_length=1, max_length=MAX_NAME)(text)
    return name


def parse_endpoints(value: Any) -> tuple[Endpoint, ...]:
    endpoints = []
    for item in re.split(r"[,\s]+", value.strip()) if isinstance(value, str) else _items(value):
        if not item:
            continue
        found = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):(\d{1,5})", item)
        if found is None or not 0 < int(found[3]) < 65536:
            raise ValueError(f"{item!r} is not host:port")
        endpoint = Endpoint(parse_host(found[1] or found[2]), int(found[3]))
        if endpoint in endpoints:
            raise ValueError(f"{endpoint} is listed twice")
        endpoints.append(endpoint)
    return tuple(endpoints)


def parse_room(value: Any) -> Room:
    """Read `auto`, `0`, `20%` or a size. As in vLLM's flags, `12G` is GiB and `12g` is GB."""
    text = "".join(str(value).split())
    if text.lower() == "auto":
        return Room(is_auto=True)
    found = re.fullmatch(r"(\d{1,12}(?:\.\d*)?|\.\d+)(?:(%)|([kmgt])(i?b|i)?)?", text, re.I)
    if found is None or (float(found[1]) and not found[2] and not found[3]):
        raise ValueError("write a share such as 20%, a size such as 12G, 0 or auto")
    number, unit, suffix = float(found[1]), found[3], (found[4] or "").lower()
    if unit:
        binary = "i" in suffix or (unit.isupper() and not suffix)
        size = number * (1024 if binary else 1000) ** (1 + "kmgt".index(unit.lower()))
        return Room(bytes=math.ceil(size))
    if number > 100:
        raise ValueError("a share is at most 100%")
    return Room(share=number / 100)


def parse_layers(value: Any) -> int:
    text = str(value).strip().lower()
    if text != "all" and not re.fullmatch(r"\d{1,4}", text):
        raise ValueError("write a number of layers, or all")
    return ALL_LAYERS if text == "all" else int(text)


def scalar(kind: Any, **limits: Any) -> Callable[[Any], Any]:
    checked: Any = Annotated[kind, msgspec.Meta(**limits)]
    return lambda value: msgspec.convert(
        value.strip() if isinstance(value, str) else value, checked, strict=False
    )


def choice(*names: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        for name in names:
            if str(value).strip().lower() == name.lower():
                return name
        raise ValueError(f"there is no such choice. {suggestion(str(value), names)}".rstrip("."))

    return parse
