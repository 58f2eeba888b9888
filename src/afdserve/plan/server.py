"""What the planner asks of each way to serve, and the arithmetic that they share."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

from afdserve.plan.costs import Costs, Work


class Step(NamedTuple):
    seconds: float
    bottleneck: str


def in_turn(**parts: float) -> Step:
    return Step(sum(parts.values()), max(parts, key=parts.__getitem__))


def overlapped(one: float, other: float, not_overlapped: float) -> float:
    return max(one, other) + not_overlapped * min(one, other)


def queued(alone: float, others: float, each: float) -> float:
    """A step that takes `alone` with no queue, at a device that also has `others` to do in it.

    The others come at random. Served all at once, the step's requests would take as long as
    `each`; the wait is that of an M/D/1 queue, whose load depends on the step's own length.
    """
    return (alone + others + math.sqrt((alone - others) ** 2 + 2 * each * others)) / 2


@dataclass(frozen=True)
class Server(ABC):
    """Data-parallel engines of `tp` GPUs each, and whatever computes their experts."""

    costs: Costs
    tp: int
    engines: int
    dbo: bool = False
    stages: int = field(default=1, kw_only=True)
    """Of pipeline parallelism. Each has `tp` GPUs of the engine."""

    @property
    def gpus(self) -> int:
        """That run attention."""
        return self.tp * self.stages * self.engines

    @property
    def halves(self) -> int:
        return 1 + self.dbo

    @property
    def request_bytes(self) -> float:
        """On one GPU."""
        return self.costs.request_bytes(self.tp) / self.stages

    @property
    def in_lockstep(self) -> int:
        """How many engines wait for the slowest of them."""
        return self.engines

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def on_gpus(self, slowest: Work, tokens: float) -> Step:
        """A step in which the engines have `tokens` each in the mean."""

    @abstractmethod
    def held_bytes(self, tokens: float) -> float:
        """On a GPU that runs attention, beside the cache, for steps of at most `tokens`."""

    @abstractmethod
    def flags(self, tokens: float) -> list[str]:
        """Those that every host's command has."""

    def whole(self) -> list[str]:
        """The flags that give its size, if all its ranks are on one host."""
        flags = ["--tensor-parallel-size", str(self.tp)] * (self.tp > 1)
        flags += ["--pipeline-parallel-size", str(self.stages)] * (self.stages > 1)
        return flags + ["--data-parallel-size", str(self.engines)] * (self.engines > 1)

    def step(self, slowest: Work, tokens: float) -> Step:
        host = Step(self.costs.host_s(slowest.requests), "host")
        return max(self.on_gpus(slowest, tokens), host)

    def room(self, tokens: float) -> int:
        """How many requests an engine's cache holds."""
        spare = self.costs.spare_bytes(self.held_bytes(tokens))
        return int(max(spare, 0) // self.request_bytes)
