"""An attention rank's connection to one FFN endpoint, kept up by a thread of its own."""

import threading
import time
from collections.abc import Sequence
from typing import Protocol

from afdserve.config import AfdConfig, Endpoint
from afdserve.errors import AfdError, ProtocolError, Refused
from afdserve.exchange.control.messages import Caller, Heartbeat, Identity, Welcome
from afdserve.exchange.lane.base import Lane
from afdserve.exchange.transports.base import AttentionEnd
from afdserve.exchange.transports.connection import Connection, Unusable
from afdserve.logs import log

HEARTBEAT_S = 0.25
REDIAL_S = 0.2
REDIAL_AFTER_REFUSAL_S = 2.0


class LinkOwner(Protocol):
    """The exchange, as its links know it. They call the methods, each on its own thread."""

    config: AfdConfig
    caller: Caller
    identity: Identity
    ends: Sequence[AttentionEnd]
    lanes: Sequence[Lane]
    attachable: threading.Event
    """Set once `lanes` exist, or never will."""
    closed: threading.Event

    def link_starting(self, welcome: Welcome) -> None:
        """Called at each dial of an FFN rank that has yet to load its experts."""

    def admit(self, link: "Link", welcome: Welcome) -> None:
        """Raises `Refused` if this FFN rank does not fit with the others."""

    def heartbeat(self) -> Heartbeat: ...

    def link_serving(self, link: "Link") -> None: ...

    def link_lost(self, link: "Link") -> bool:
        """Returns whether to dial again."""

    def fail(self, reason: str) -> None: ...


class Link(Connection):
    """Dial, wait for the lanes to exist, attach them, exchange heartbeats; on any loss, again."""

    def __init__(self, owner: LinkOwner, slot: int, endpoint: Endpoint) -> None:
        super().__init__(slot, endpoint, owner.caller, owner.identity)
        self.end = owner.ends[0]
        """Of the transport in use."""
        self.problem = "not dialled yet"
        self.refused = False
        self._owner = owner
        self._thread = threading.Thread(target=self._run, name=f"afd-link-{slot}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        if (channel := self.channel) is not None:
            channel.shutdown()
        self._thread.join(1.0)

    def _run(self) -> None:
        try:
            self._redial()
        except Exception as error:
            log.exception("The link to %s ended", self)
            self._owner.fail(f"The link to {self} ended on {error!r}. Restart this server.")

    def _redial(self) -> None:
        owner, again = self._owner, True
        while again and not owner.closed.is_set():
            refused = False
            try:
                self._try_each_transport()
                self.problem = "it is loading its weights"
            except (OSError, AfdError) as error:
                refused = isinstance(error, Refused)
                problem = getattr(error, "strerror", None) or str(error)
                if refused and problem != self.problem and owner.lanes:
                    log.error("%s is not used: %s", self, problem)
                self.problem = problem
            self.refused = refused
            was_serving = self.attached is not None
            self.welcome = self.attached = self.doorbell = None
            if was_serving:
                again = owner.link_lost(self)
            if self.channel is not None:
                self.channel.close()
                self.channel = None
            owner.closed.wait(REDIAL_AFTER_REFUSAL_S if refused else REDIAL_S)

    def _try_each_transport(self) -> None:
        for end in self._owner.ends:
            try:
                return self._session(end)
            except Unusable as reason:
                if self.attached is not None:
                    raise
                if end is self._owner.ends[-1]:
                    raise Refused(str(reason)) from None
                if self.welcome is not None:
                    log.info("%s is reached another way, since %s", self, reason)

    def _session(self, end: AttentionEnd) -> None:
        """Returns if the FFN rank is not ready, or the exchange closes."""
        owner = self._owner
        welcome = self.dial(self.endpoint)
        if not welcome.ready:
            owner.link_starting(welcome)
            return
        owner.admit(self, welcome)
        self.end, self.transport = end, end.name
        end.reach(self, welcome)
        self.welcome, self.refused = welcome, False
        self.problem = "connected, but not attached yet"
        while not owner.attachable.wait(HEARTBEAT_S):
            self._beat()
        if owner.closed.is_set():
            return
        self.attached = end.attach(self, owner.lanes)
        owner.link_serving(self)
        while not owner.closed.is_set():
            self._beat()
            deadline = time.monotonic() + HEARTBEAT_S
            while (left := deadline - time.monotonic()) > 0:
                if (message := self.receive(left)) is not None:
                    raise ProtocolError(f"unexpected {type(message).__name__}")

    def _beat(self) -> None:
        assert self.channel is not None
        self.channel.send(self._owner.heartbeat())
        timeout = self._owner.config.connector_extra_config.peer_timeout_s
        if not isinstance(self.receive(timeout), Heartbeat):
            raise TimeoutError(f"no heartbeat for {timeout:g} s")
