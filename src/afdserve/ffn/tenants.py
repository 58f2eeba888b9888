"""What an FFN rank has done for each tenant, by name."""

import dataclasses
from typing import Any

MAX_TENANTS = 256
"""Beyond this many names, those that left longest ago are forgotten."""


@dataclasses.dataclass(slots=True)
class Usage:
    lanes: int = 0
    requests: int = 0
    tokens: int = 0
    compute_seconds: float = 0.0
    """Its share, by tokens, of each batch's time."""
    answer_seconds: float = 0.0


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
        return {name: dataclasses.asdict(x) for name, x in sorted(self._usage.copy().items())}
