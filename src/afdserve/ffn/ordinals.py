"""Numbers for the attention ranks of an FFN rank, by which they spread over its replicas.

Their own rank numbers will not do: every server counts its ranks from 0.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator

from afdserve.exchange.control.messages import Caller


class Ordinals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken: list[tuple[Caller, int]] = []
        """One entry for each connection; a caller has two while it changes transport."""

    @contextlib.contextmanager
    def assigned(self, caller: Caller) -> Iterator[int]:
        """The number that `caller` has, or else the lowest free one."""
        with self._lock:
            taken = dict(self._taken)
            free = next(number for number in itertools.count() if number not in taken.values())
            entry = caller, taken.get(caller, free)
            self._taken.append(entry)
        try:
            yield entry[1]
        finally:
            with self._lock:
                self._taken.remove(entry)
