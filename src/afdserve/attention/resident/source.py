"""The host copy that resident experts come from, borrowed from a CPU FFN rank on this host."""

import contextlib
from collections.abc import Sequence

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


class ExpertSource:
    def __init__(self, links: Sequence[Link], caller: Caller, identity: Identity) -> None:
        """Raises `ConfigError`, with the reason alone, if none of the CPU ranks lends it."""
        self._as = caller, identity
        problem = "no FFN rank is on a CPU"
        for link in links:
            welcome = link.welcome
            if welcome is None:
                continue
            if welcome.experts != tuple(range(identity.experts)):
                raise ConfigError("the experts are in more than one shard")
            try:
                with contextlib.closing(dial(welcome.local_address, *self._as)[0]) as channel:
                    channel.send(BorrowExperts())
                    self.shared = channel.expect(SharedExperts, ATTACH_TIMEOUT_S)
                    self.copy = HostCopy(self.shared.manifest, channel.descriptors(1)[0])
                return
            except OSError as error:
                problem = f"{link} is not a process of this host and user ({error})"
            except AfdError as error:
                problem = f"{link} lends no experts ({error})"
        raise ConfigError(problem)

    def offer(self, starting: Welcome) -> None:
        """To an FFN rank that has yet to load. One on another host simply loads its own."""
        with (
            contextlib.suppress(OSError, AfdError),
            contextlib.closing(dial(starting.local_address, *self._as)[0]) as channel,
        ):
            channel.send(self.shared, [self.copy.region.fd])
