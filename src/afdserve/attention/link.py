"""An attention rank's connection to one FFN endpoint, kept up by a thread of its own."""

import threading
import time
from typing import TYPE_CHECKING

from afdserve.config import Endpoint
from afdserve.errors import AfdError, ProtocolError, Refused
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.handshake import dial
from afdserve.exchange.control.messages import (
    MAX_LANES_PER_PEER,
    Answered,
    AttachCollective,
    Attached,
    Declined,
    Heartbeat,
    Message,
    Welcome,
)
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.transports.local import ffn_end as local
from afdserve.exchange.transports.network.relay import Job
from afdserve.logs import log

if TYPE_CHECKING:
    from afdserve.attention.exchange import Exchange

HEARTBEAT_S = 0.25
REDIAL_S = 0.2
REDIAL_AFTER_REFUSAL_S = 2.0
ATTACH_TIMEOUT_S = 180.0


class NotJoined(AfdError):
    """The FFN rank declined the transport."""


class Link:
    """Dial, wait for the lanes to exist, attach them, exchange heartbeats; on any loss, again."""

    def __init__(self, exchange: "Exchange", slot: int, endpoint: Endpoint) -> None:
        self.slot, self.endpoint = slot, endpoint
        self.channel: Channel | None = None
        self.welcome: Welcome | None = None
        """Set while a ready FFN rank is connected."""
        self.attached: Attached | None = None
        """Set while it serves our lanes."""
        self.transport = ""
        self.doorbell: Doorbell | None = None
        self.problem = "not dialled yet"
        self.refused = False
        self.answers = [threading.Semaphore(0) for _ in range(MAX_LANES_PER_PEER)]
        self._exchange = exchange
        self._thread = threading.Thread(target=self._run, name=f"afd-link-{slot}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def __str__(self) -> str:
        return f"FFN rank {self.slot} at {self.endpoint}"

    def lost_for_good(self, cause: object) -> str:
        return (
            f"Lost {self} ({cause}). The collective connector cannot recover: restart the "
            "deployment, or use the local or network connector."
        )

    def close(self) -> None:
        if (channel := self.channel) is not None:
            channel.shutdown()
        self._thread.join(1.0)

    def _run(self) -> None:
        try:
            self._redial()
        except Exception as error:
            log.exception("The link to %s ended", self)
            self._exchange.fail(f"The link to {self} ended on {error!r}. Restart this server.")

    def _redial(self) -> None:
        exchange = self._exchange
        while not exchange.closed.is_set():
            refused = False
            try:
                self._session()
                self.problem = "it is loading its weights"
            except (OSError, AfdError) as error:
                refused = isinstance(error, Refused)
                problem = getattr(error, "strerror", None) or str(error)
                if refused and problem != self.problem and exchange.lanes:
                    log.error("%s is not used: %s", self, problem)
                self.problem = problem
            self.refused = refused
            was_serving = self.attached is not None
            self.welcome = self.attached = self.doorbell = None
            if was_serving:
                exchange.link_lost(self)
            if self.channel is not None:
                self.channel.close()
                self.channel = None
            if was_serving and exchange.collective:
                return
            exchange.closed.wait(REDIAL_AFTER_REFUSAL_S if refused else REDIAL_S)

    def _dial(self, address: Endpoint | str) -> Welcome:
        channel, welcome = dial(address, self._exchange.caller, self._exchange.identity)
        previous, self.channel = self.channel, channel
        if previous is not None:
            previous.close()
        return welcome

    def _session(self) -> None:
        exchange = self._exchange
        welcome = self._dial(self.endpoint)
        if not welcome.ready:
            return
        exchange.admit(self, welcome)
        self.transport = "collective" if exchange.collective else self._choose(welcome)
        self.welcome, self.refused = welcome, False
        self.problem = "connected, but not attached yet"
        while not exchange.attachable.wait(HEARTBEAT_S):
            self._beat()
        if exchange.closed.is_set():
            return
        try:
            self.welcome, self.attached = self._attach_or_fall_back(welcome)
        except NotJoined as reason:
            raise Refused(f"the {self.transport} connector failed: {reason}") from None
        exchange.link_serving(self)
        while not exchange.closed.is_set():
            self._beat()
            deadline = time.monotonic() + HEARTBEAT_S
            while (left := deadline - time.monotonic()) > 0:
                if (message := self._next(left)) is not None:
                    raise ProtocolError(f"unexpected {type(message).__name__}")

    def _choose(self, welcome: Welcome) -> str:
        connector = self._exchange.config.connector
        if connector == "network":
            return connector
        try:
            self._dial(welcome.local_address)
        except OSError as error:
            if connector == "local":
                raise Refused(
                    f"the local connector needs the same host, network namespace and user "
                    f"({error}). Use the auto or network connector"
                ) from None
            return "network"
        return "local"

    def _attach_or_fall_back(self, welcome: Welcome) -> tuple[Welcome, Attached]:
        try:
            return welcome, self._attach(welcome)
        except NotJoined as reason:
            if self.transport != "local" or self._exchange.config.connector != "auto":
                raise
            log.info("%s cannot map our lanes (%s), so it is reached by network", self, reason)
        welcome, self.transport = self._dial(self.endpoint), "network"
        self._exchange.admit(self, welcome)
        return welcome, self._attach(welcome)

    def _attach(self, welcome: Welcome) -> Attached:
        exchange = self._exchange
        assert self.channel is not None
        if self.transport == "collective":
            timeout_s = exchange.config.recovery_timeout_s
            self.channel.send(
                AttachCollective(
                    exchange.lane_count, exchange.lane_tokens, exchange.device.type, timeout_s
                )
            )
        else:
            if self.transport == "network":
                settings = exchange.config.connector_extra_config
                job = Job(
                    exchange.identity, welcome.shard, welcome.shards, str(exchange.device),
                    settings.network_interface, settings.network_fp8,
                )  # fmt: skip
                self.channel = exchange.relay.adopt(self.channel, job)
            self.channel.send(*local.offer(exchange.mailboxes, self.slot, rings=exchange.rings))
        reply = self._next(ATTACH_TIMEOUT_S)
        if not isinstance(reply, Attached):
            raise TimeoutError(f"it did not take our lanes within {ATTACH_TIMEOUT_S:g} s")
        if self.transport != "collective":
            self.doorbell = Doorbell(self.channel.descriptors(1)[0])
        return reply

    def _beat(self) -> None:
        assert self.channel is not None
        self.channel.send(self._exchange.heartbeat())
        timeout = self._exchange.config.connector_extra_config.peer_timeout_s
        if not isinstance(self._next(timeout), Heartbeat):
            raise TimeoutError(f"no heartbeat for {timeout:g} s")

    def _next(self, timeout: float) -> Message | None:
        """The next message that is not an Answered."""
        assert self.channel is not None
        deadline = time.monotonic() + timeout
        while isinstance(message := self.channel.receive(deadline - time.monotonic()), Answered):
            self.answers[message.lane].release()
        if isinstance(message, Declined):
            raise NotJoined(message.reason)
        return message
