"""Long requests that give way to other tenants' short ones, and so are computed in pieces."""

from dataclasses import dataclass
from typing import Self

from afdserve.exchange.lane.layout import Rows
from afdserve.exchange.lane.remote import RemoteLane, Request
from afdserve.experts import MAX_BATCH_REQUESTS


@dataclass(eq=False, slots=True, kw_only=True)
class Piece(Request):
    """Some rows of `whole`. To an executor it is a request like any other."""

    whole: Request
    is_last: bool

    @classmethod
    def of(cls, whole: Request, start: int, count: int) -> Self:
        rows = Rows(*(part[start : start + count] for part in whole.rows))
        is_last = start + count == whole.tokens
        return cls(whole.lane, whole.layer, count, rows, whole=whole, is_last=is_last)


class Pieces:
    """The requests take turns, and only one batch of them runs at a time."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        """The most in one batch."""
        self._begun: dict[Request, int] = {}
        """How many tokens of each request have been taken, in the order of their turns."""
        self._running = 0

    @property
    def ready(self) -> bool:
        return bool(self._begun) and not self._running

    def add(self, request: Request) -> None:
        self._begun[request] = 0

    def forget(self, lane: RemoteLane) -> None:
        self._begun = {x: begun for x, begun in self._begun.items() if x.lane is not lane}

    def take(self) -> list[Request]:
        """A piece of the request whose turn it is, and others for its layer that fit beside it."""
        batch: list[Request] = []
        room = self.tokens
        for whole, start in list(self._begun.items()):
            left = whole.tokens - start
            # Equal pieces, since a short last one would read the weights for a few rows.
            count = -(-left // -(-left // self.tokens))
            if batch and (whole.layer != batch[0].layer or count > room):
                continue
            batch.append(Piece.of(whole, start, count))
            room -= count
            del self._begun[whole]
            if count < left:
                self._begun[whole] = start + count
            if len(batch) == MAX_BATCH_REQUESTS:
                break
        self._running = len(batch)
        return batch

    def finished(self) -> None:
        """Call it for each piece that was taken, even if its lane has gone."""
        self._running -= 1
