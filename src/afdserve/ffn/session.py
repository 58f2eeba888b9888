"""An FFN rank's session with one attention rank, on that connection's own thread."""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

import msgspec

from afdserve.errors import ProtocolError, Refused
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.fields import Message
from afdserve.exchange.control.lane_messages import Attach, Declined, Dispatch, Echo, Full, Join
from afdserve.exchange.control.messages import BorrowExperts, Caller, Heartbeat, StepCounters
from afdserve.exchange.transports.base import Attachment
from afdserve.exchange.transports.connection import NoRoom
from afdserve.exchange.transports.local.peer_writes import echo
from afdserve.ffn.attachments import Attachments
from afdserve.ffn.loop import Loop
from afdserve.logs import log

T = TypeVar("T")


class Session:
    def __init__(
        self,
        caller: Caller,
        channel: Channel,
        loop: Loop,
        attachments: Attachments,
        stopped: threading.Event,
        refuse: Callable[[Exception], None],
        lend_experts: Callable[[], None],
    ) -> None:
        self.caller, self._channel, self._loop = caller, channel, loop
        self._attachments, self._stopped, self._refuse = attachments, stopped, refuse
        self._lend_experts = lend_experts
        self.heartbeat = Heartbeat(False, [], StepCounters())
        self.attachment: Attachment | None = None
        self._joined = False

    def run(self, patience_s: float) -> None:
        """Until the peer leaves, or is silent for `patience_s`."""
        caller = self.caller
        try:
            while (message := self._receive(patience_s)) is not None:
                self._handle(message)
        finally:
            if self.attachment is not None and not self._stopped.is_set():
                log.info("%s left", caller)
                self._loop.call(functools.partial(self._attachments.close, caller, self.attachment))

    def _receive(self, timeout: float) -> Message | None:
        link = self.attachment.link if self.attachment else None
        return (link or self._channel).receive(timeout)

    def _handle(self, message: Message) -> None:
        attachment, channel = self.attachment, self._channel
        lanes = attachment.lanes if attachment else []
        if isinstance(message, Dispatch) and message.lane < len(lanes):
            lanes[message.lane].announce(message)
        elif isinstance(message, Heartbeat):
            # Echoed from here, so that it never waits for the loop, however busy that is.
            self.heartbeat = message
            spent = sum(map(self._loop.answer_seconds, lanes))
            channel.send(msgspec.structs.replace(message, answer_seconds=spent))
        elif isinstance(message, Join) and attachment and not self._joined:
            self._joined = True
            threading.Thread(
                target=self._join, args=[attachment], name="afd-join", daemon=True
            ).start()
        elif isinstance(message, Attach) and attachment is None:
            self._attach(message)
        elif isinstance(message, Echo) and attachment is None:
            backend = self._attachments.context.backend
            if (reply := self._on_loop(lambda: echo(message, channel, backend))) is not None:
                channel.send(reply)
        elif isinstance(message, BorrowExperts):
            self._lend_experts()
        else:
            raise ProtocolError(f"unexpected {type(message).__name__}")

    def _on_loop(self, work: Callable[[], T]) -> T | None:
        """None if the rank stops, or if it fails, which the peer is told."""
        outcome = self._loop.call(work)
        while not outcome.done():
            if self._stopped.wait(0.005):
                return None
        self._channel.close_descriptors()
        try:
            return outcome.result()
        except NoRoom as error:
            self._channel.send(Full(str(error), error.passing))
            raise
        except Refused:
            raise
        except Exception as error:  # The drivers' and NIXL's exceptions share no base class.
            self._channel.send(Declined(str(error) or type(error).__name__))
            return None

    def _attach(self, message: Attach) -> None:
        caller, channel = self.caller, self._channel
        self.attachment = self._on_loop(
            lambda: self._attachments.open(caller, channel, message, self._refuse)
        )
        if self.attachment is not None:
            log.info("%s attached", caller)
            channel.send(self.attachment.reply, self.attachment.descriptors)

    def _join(self, attachment: Attachment) -> None:
        try:
            attachment.join()
        except Refused as error:
            self._refuse(error)
