"""An FFN rank's session with one attention rank, on that connection's own thread."""

import functools
import threading
from collections.abc import Callable

from afdserve.errors import ProtocolError, Refused
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.fields import Message
from afdserve.exchange.control.lane_messages import Attach, Declined, Dispatch, Full, Join
from afdserve.exchange.control.messages import BorrowExperts, Caller, Heartbeat, StepCounters
from afdserve.exchange.transports.base import Attachment
from afdserve.exchange.transports.connection import NoRoom
from afdserve.ffn.attachments import Attachments
from afdserve.ffn.loop import Loop
from afdserve.logs import log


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

    def __str__(self) -> str:
        caller = self.caller
        return f"Attention rank {caller.rank} on {caller.host} (pid {caller.pid})"

    def run(self, patience_s: float) -> None:
        """Until the peer leaves, or is silent for `patience_s`."""
        caller = self.caller
        try:
            while (message := self._channel.receive(patience_s)) is not None:
                self._handle(message)
        finally:
            if self.attachment is not None and not self._stopped.is_set():
                log.info("%s left", self)
                self._loop.call(functools.partial(self._attachments.close, caller, self.attachment))

    def _handle(self, message: Message) -> None:
        attachment = self.attachment
        if isinstance(message, Dispatch) and attachment and message.lane < len(attachment.lanes):
            attachment.lanes[message.lane].announce(message)
        elif isinstance(message, Heartbeat):
            # Echoed from here, so that it never waits for the loop, however busy that is.
            self.heartbeat = message
            self._channel.send(message)
        elif isinstance(message, Join) and attachment:
            self._loop.call(functools.partial(self._join, attachment))
        elif isinstance(message, Attach) and attachment is None:
            self._attach(message)
        elif isinstance(message, BorrowExperts):
            self._lend_experts()
        else:
            raise ProtocolError(f"unexpected {type(message).__name__}")

    def _attach(self, message: Attach) -> None:
        caller, channel = self.caller, self._channel
        opening = self._loop.call(
            lambda: self._attachments.open(caller, channel, message, self._refuse)
        )
        while not opening.done():
            if self._stopped.wait(0.005):
                return
        try:
            self.attachment = opening.result()
        except NoRoom as error:
            channel.send(Full(str(error), error.passing))
            raise
        except Refused:
            raise
        except Exception as error:  # The drivers' and NIXL's exceptions share no base class.
            channel.send(Declined(str(error) or type(error).__name__))
            return
        log.info("%s attached", self)
        channel.send(self.attachment.reply, self.attachment.descriptors)

    def _join(self, attachment: Attachment) -> None:
        try:
            attachment.join()
        except RuntimeError as error:
            self._refuse(error)
