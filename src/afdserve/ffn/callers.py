"""The attention ranks that an FFN rank knows of, for status."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from afdserve.attention.report import entry_of
from afdserve.exchange.control.messages import Caller, Heartbeat
from afdserve.ffn.session import Session

COMPLAINT_S = 5.0
"""Longer than a refused rank takes to dial again."""
MAX_COMPLAINTS = 256


class Callers:
    """Those in session, and those that lately said they cannot use this rank. Thread-safe."""

    def __init__(self) -> None:
        self._sessions: set[Session] = set()
        self._complaints: dict[Caller, tuple[float, Heartbeat]] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def in_session(self, session: Session) -> Iterator[None]:
        self._sessions.add(session)
        try:
            yield
        finally:
            self._sessions.remove(session)
            if session.attachment is not None:
                with self._lock:
                    self._complaints.pop(session.caller, None)

    def complain(self, caller: Caller, heartbeat: Heartbeat) -> None:
        with self._lock:
            self._complaints.pop(caller, None)
            self._complaints[caller] = time.monotonic() + COMPLAINT_S, heartbeat
            if len(self._complaints) > MAX_COMPLAINTS:
                del self._complaints[next(iter(self._complaints))]

    def entries(self) -> list[dict[str, Any]]:
        now = time.monotonic()
        with self._lock:
            heard = [(x, beat) for x, (until, beat) in self._complaints.items() if until > now]
        heard += [(session.caller, session.heartbeat) for session in list(self._sessions)]
        latest = dict(sorted(heard, key=lambda pair: pair[1].uptime_seconds))
        return [entry_of(caller, heartbeat) for caller, heartbeat in latest.items()]
