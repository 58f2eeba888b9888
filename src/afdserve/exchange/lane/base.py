"""What the forward pass sees of the experts: dispatch a request, and later combine its answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
import torch

from afdserve.backends.base import Backend
from afdserve.exchange.control.messages import Identity
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.placement import NOBODY, owner_of

CHECK_INTERVAL_S = 0.1


class LaneContext(NamedTuple):
    """The attention rank, as its lanes need to know it."""

    identity: Identity
    backend: Backend
    capacity: int
    """The most tokens in one request."""
    shards: int
    owners: torch.Tensor
    """The owner table: int32 [layers, experts], on the rank's device."""
    check: Callable[[], None]
    """Raises once the exchange has failed."""
    ring: Callable[[int], None]
    """Wakes the FFN rank in a slot."""
    halts: bool = False
    """Whether a stream that wakes without its answer must stop until the process ends."""
    common: tuple[int, ...] = ()
    """The slots that share their memory for answers. No FFN rank in one may map the lane."""
    fp8_rows: bool = False
    """Whether dispatch quantises the rows. Only where the back end `quantises_rows`."""


class Routed(NamedTuple):
    """A batch after its router. All are contiguous, and stay unchanged until `combine` returns."""

    hidden: torch.Tensor
    """[tokens, hidden_size]"""
    ids: torch.Tensor
    """int32 [tokens, top_k]. An id outside the model's experts contributes nothing."""
    weights: torch.Tensor
    """float32 [tokens, top_k]"""
    split: bool = False
    """Whether it is one half of a split step."""


def look_up(owners: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Each id's entry in one layer's owner table."""
    inside = ids.clamp(0, len(owners) - 1)
    return owners[inside].masked_fill_(inside != ids, NOBODY)


def picks_by_shard(picks: np.ndarray, shards: int) -> list[int]:
    """How many of `picks` each shard owns."""
    counts = np.bincount(owner_of(picks.ravel()) - NOBODY, minlength=1 + shards)
    return cast(list[int], counts[1 : 1 + shards].tolist())


class Lane(ABC):
    """Carries one request at a time. The thread of one micro-batch alternates the two calls."""

    def __init__(self, context: LaneContext) -> None:
        self.context = context

    @abstractmethod
    def dispatch(self, layer: int, batch: Routed, rows: range) -> None:
        """Decide the owner of each pick in `rows` (not empty), and ask those shards.

        It waits for no FFN rank.
        """

    @abstractmethod
    def combine(self, out: torch.Tensor) -> None:
        """Fill `out` [len(rows), hidden_size] with the sum of the asked shards' answers.

        Blocks the calling thread or only the device's stream, until the answers come or the
        exchange fails. `Exchange.check` must pass before anything computed from `out` is used.
        """

    @property
    @abstractmethod
    def sent_picks(self) -> int:
        """So far. Any thread may ask, and none waits for the device."""

    def set_padding(self, tokens: int, real: int) -> None:  # noqa: B027
        """Until the next call, a batch of `tokens` rows has only `real` that matter."""


class SharedLane(Lane):
    """A lane in memory that other processes map. A request stays there until it is answered."""

    def __init__(self, context: LaneContext, memory: LaneMemory) -> None:
        super().__init__(context)
        self.memory = memory
        self.doorbell = Doorbell()
        """Rung with each answer, unless the lane is in a graph."""

    @property
    def sent_picks(self) -> int:
        return int(self.memory.sent[0])

    @abstractmethod
    def real_rows(self, batch: Routed, rows: range) -> torch.Tensor:
        """How many of `rows` are no padding: one int32 on the device, valid until the next call."""

    @abstractmethod
    def picks(self, count: int) -> torch.Tensor:
        """The entries that the last dispatch gave its `count` rows. Padding has NOBODY."""
