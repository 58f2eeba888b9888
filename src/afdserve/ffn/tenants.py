"""What an FFN rank has done for each tenant, by name."""

from typing import Any

from afdserve.ffn.counters import Usage

MAX_TENANTS = 256
"""Beyond this many names, those that left longest ago are forgotten."""


class Tenants:
    """Any thread may call `report`; the loop's does the rest."""

    def __init__(self) -> None:
        self._usage: dict[str, Usage] = {}

    def attach(self, name: str) -> Usage:
        usage = self._usage.setdefault(name, Usage())
        usage.lanes += 1
        absent = [other for other, kept in self._usage.items() if not kept.lanes]
        for other in absent[: max(len(self._usage) - MAX_TENANTS, 0)]:
            del self._usage[other]
        return usage

    def detach(self, name: str) -> None:
        usage = self._usage.pop(name)
        usage.lanes -= 1
        self._usage[name] = usage

    def report(self) -> dict[str, dict[str, Any]]:
        return {name: x.report() for name, x in sorted(self._usage.copy().items())}
