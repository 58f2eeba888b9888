"""The host copy that resident experts come from, borrowed from a CPU FFN rank on this host."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

from afdserve.attention.link import Link
from afdserve.errors import AfdError, ConfigError
from afdserve.exchange.control.handshake import dial
from afdserve.exchange.control.messages import (
    BorrowExperts,
    Caller,
    Identity,
    SharedExperts,
    Welcome,
)
from afdserve.exchange.transports.connection import ATTACH_TIMEOUT_S
from afdserve.experts.host_copy import HostCopy

FIRST_RETIMING_S = 8.0


class ExpertSource:
    def __init__(self, links: Sequence[Link], caller: Caller, identity: Identity) -> None:
        """Raises `ConfigError`, with the reason alone, if none of the CPU ranks lends it."""
        self._as, self._pause_s = (caller, identity), FIRST_RETIMING_S
        problem = "no FFN rank is on a CPU"
        for link in links:
            welcome = link.welcome
            if welcome is None:
                continue
            if welcome.experts != tuple(range(identity.experts)):
                raise ConfigError("the experts are in more than one shard")
            try:
                with self._borrowed(welcome) as (self.shared, descriptor):
                    self.copy = HostCopy(self.shared.manifest, descriptor)
                self._lender, self._timed_at = link, time.monotonic()
                return
            except OSError as error:
                problem = f"{link} is not a process of this host and user ({error})"
            except AfdError as error:
                problem = f"{link} lends no experts ({error})"
        raise ConfigError(problem)

    @contextlib.contextmanager
    def _borrowed(self, lender: Welcome) -> Iterator[tuple[SharedExperts, int]]:
        with contextlib.closing(dial(lender.local_address, *self._as)[0]) as channel:
            channel.send(BorrowExperts())
            yield channel.expect(SharedExperts, ATTACH_TIMEOUT_S), channel.descriptors(1)[0]

    def retime_if_due(self) -> None:
        """A thread renews the costs in `shared`, at intervals that double."""
        if (now := time.monotonic()) >= self._timed_at + self._pause_s:
            self._timed_at, self._pause_s = now, 2 * self._pause_s
            threading.Thread(target=self._retime, name="afd-retime", daemon=True).start()

    def _retime(self) -> None:
        if lender := self._lender.welcome:
            with contextlib.suppress(OSError, AfdError), self._borrowed(lender) as (timed, _):
                best = self.shared  # A restarted FFN rank does not know the earlier times.
                if timed.send_s <= best.send_s:
                    self.shared = SharedExperts(best.manifest, timed.send_s, timed.pick_s)

    def offer(self, starting: Welcome) -> None:
        """To an FFN rank that has yet to load. One on another host simply loads its own."""
        with (
            contextlib.suppress(OSError, AfdError),
            contextlib.closing(dial(starting.local_address, *self._as)[0]) as channel,
        ):
            channel.send(self.shared, [self.copy.region.fd])
