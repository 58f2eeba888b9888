"""An attention rank's connection to one FFN endpoint, kept up by a thread of its own."""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Protocol

from afdserve.attention.addresses import runs_here
from afdserve.config import AfdConfig, Endpoint
from afdserve.errors import AfdError, ProtocolError, Refused
from afdserve.exchange.control.handshake import dial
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

    def count_answers(self, shard: int, seconds: float) -> None: ...

    def link_lost(self, link: "Link") -> bool:
        """Returns whether to dial again."""

    def fail(self, reason: str) -> None: ...


class Link(Connection):
    """Dial, wait for the lanes to exist, attach them, exchange heartbeats; on any loss, again."""

    def __init__(self, owner: LinkOwner, slot: int, endpoint: Endpoint, rank: int) -> None:
        super().__init__(slot, endpoint, owner.caller, owner.identity)
        self.rank, self.listed = rank, owner.config.endpoint(rank)
        """Which of the listed endpoints it is for."""
        self.target, self.wanted = endpoint, True
        """Where it dials next, and whether it does."""
        self.end = owner.ends[0]
        """Of the transport in use."""
        self.problem = "not dialled yet"
        self.refusal: Refused | None = None
        self.shard: int | None = None
        """That of the last FFN rank that was admitted."""
        self.peer: str | None = None
        """While one is admitted, its IP address."""
        self.process = self.served_by = ""
        """The `local_address` of the admitted rank, and of the last that was given the lanes."""
        self._starting = ""
        """That of the last rank that was found loading its weights."""
        self._answer_seconds = 0.0
        self._owner = owner
        self._thread = threading.Thread(target=self._run, name=f"afd-link-{slot}", daemon=True)

    def __str__(self) -> str:
        behind = "" if self.endpoint == self.listed else f" ({self.endpoint.host})"
        return f"FFN rank {self.rank} at {self.listed}{behind}"

    @property
    def refused(self) -> bool:
        return self.refusal is not None

    @property
    def is_far(self) -> bool:
        """Whether its FFN rank is known not to map the lanes."""
        ends = self._owner.ends
        if self.welcome is not None:
            return not self.end.peer_maps_lanes
        if not ends[0].peer_maps_lanes:
            return True
        return (
            not ends[-1].peer_maps_lanes and bool(self._starting) and not runs_here(self._starting)
        )

    def aim(self, target: Endpoint) -> None:
        self.target, self.wanted = target, True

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
            if self.wanted:
                again = self._attempt()
            owner.closed.wait(REDIAL_AFTER_REFUSAL_S if self.refused else REDIAL_S)

    def _attempt(self) -> bool:
        """Returns whether to dial again."""
        owner, refusal = self._owner, None
        if self.endpoint != (target := self.target):
            self.endpoint, self.shard = target, None
        try:
            self._try_each_transport()
            self.problem = "it is loading its weights"
        except (OSError, AfdError) as error:
            refusal = error if isinstance(error, Refused) else None
            problem = getattr(error, "strerror", None) or str(error)
            if refusal and problem != self.problem and owner.lanes:
                log.error("%s is not used: %s", self, problem)
            self.problem = problem
        self.refusal = refusal
        was_serving, was_admitted = self.attached is not None, self.peer is not None
        self.welcome = self.attached = self.doorbell = self.peer = None
        self.process = ""
        again = not was_serving or owner.link_lost(self)
        if self.channel is not None:
            self.channel.close()
            self.channel = None
        if not was_serving and (refusal or was_admitted):
            self._complain()
        return again

    def _complain(self) -> None:
        """`afd status` asks only FFN ranks, and would otherwise find nothing wrong."""
        heartbeat = self._owner.heartbeat()
        if heartbeat.ready and heartbeat.unserved and not self._owner.closed.is_set():
            with contextlib.suppress(OSError, AfdError):
                channel, _ = dial(self.endpoint, self._owner.caller)
                with contextlib.closing(channel):
                    channel.send(heartbeat)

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
            self._starting = welcome.local_address
            owner.link_starting(welcome)
            return
        owner.admit(self, welcome)
        assert self.channel is not None
        self.shard, self.peer = welcome.shard, self.channel.socket.getpeername()[0]
        self.end, self.transport, self._answer_seconds = end, end.name, 0.0
        end.reach(self, welcome)
        self.welcome = welcome
        if not self.refused:  # A refusal stands until this attempt ends otherwise.
            self.problem = "connected, but not attached yet"
        self._beat()
        while not owner.attachable.wait(HEARTBEAT_S):
            self._beat()
        if owner.closed.is_set():
            return
        self.served_by = welcome.local_address
        self.attached, self.refusal = end.attach(self, owner.lanes), None
        owner.link_serving(self)
        while not owner.closed.is_set():
            self._beat()
            deadline = time.monotonic() + HEARTBEAT_S
            while (left := deadline - time.monotonic()) > 0:
                if (message := self.receive(left)) is not None:
                    raise ProtocolError(f"unexpected {type(message).__name__}")

    def _beat(self) -> None:
        assert self.channel is not None and self.shard is not None
        self.channel.send(self._owner.heartbeat())
        timeout = self._owner.config.connector_extra_config.peer_timeout_s
        if not isinstance(echo := self.receive(timeout), Heartbeat):
            raise TimeoutError(f"no heartbeat for {timeout:g} s")
        self._owner.count_answers(self.shard, max(echo.answer_seconds - self._answer_seconds, 0))
        self._answer_seconds = echo.answer_seconds
