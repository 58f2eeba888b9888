"""The lanes that an FFN rank serves, within its limits. Only the loop's thread comes here."""

import threading
import time
from collections.abc import Callable

from afdserve.errors import Refused
from afdserve.exchange import transports
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.lane_messages import Attach
from afdserve.exchange.control.messages import Caller
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.lane.remote import RankContext
from afdserve.exchange.transports.base import Attachment
from afdserve.exchange.transports.connection import NoRoom
from afdserve.ffn.loop import Loop

FLUSH_S = 1.0


class Attachments:
    def __init__(self, context: RankContext, loop: Loop) -> None:
        self.context, self._loop = context._replace(is_compiled=loop.is_compiled), loop
        self._ends = {
            transport.name: transport.ffn_end(self.context)
            for transport in transports.ALL
            if transports.keeps_store_order() or not transport.shares_lanes
        }
        self._open: dict[Caller, tuple[Attachment, int]] = {}
        self.lanes = self.bytes = self.resting_bytes = 0
        """The last is of departed ranks' lanes that cannot be freed yet."""

    def open(
        self,
        caller: Caller,
        channel: Channel,
        message: Attach,
        on_error: Callable[[Exception], None],
    ) -> Attachment:
        if message.transport not in self._ends:
            raise Refused(f"{message.transport} needs an x86-64 host. Use the collective connector")
        # A rank that gave us up and came back: two lanes on one slot could overtake each other.
        if caller in self._open:
            self.close(caller, self._open[caller][0])
        size = message.lanes * LaneMemory.payload_bytes(self.context.identity, message.tokens, 1)
        self._check_limits(message, size)
        attachment = self._ends[message.transport].accept(message, channel)
        self._open[caller] = attachment, size
        self.lanes += message.lanes
        self.bytes += size
        for lane in attachment.lanes:
            self._loop.add(lane, on_error, caller)
        return attachment

    def _check_limits(self, message: Attach, size: int) -> None:
        settings = self.context.settings
        if self.lanes + message.lanes > settings.max_lanes:
            raise NoRoom(
                f"it serves its limit of {settings.max_lanes} lanes. Raise max_lanes on it, or "
                "give this rank other FFN ranks"
            )
        room = (settings.max_lane_mib << 20) - self.bytes
        if size > room:
            raise NoRoom(
                f"lanes of {size >> 20} MiB would take it past its limit of "
                f"{settings.max_lane_mib} MiB. Raise max_lane_mib on it, or lower lane_tokens"
            )
        if size > room - self.resting_bytes:
            raise NoRoom(
                f"{self.resting_bytes >> 20} MiB of departed ranks' lanes are still resting, which "
                "takes up to a minute. Raise max_lane_mib on it to avoid the wait",
                passing=True,
            )

    def flush(self) -> None:
        """Call once the loop has ended."""
        deadline = time.monotonic() + FLUSH_S
        for attachment, _ in self._open.values():
            if attachment.link:
                attachment.link.flush(deadline)

    def close(self, caller: Caller, attachment: Attachment) -> None:
        if caller not in self._open or self._open[caller][0] is not attachment:
            return
        size = self._open.pop(caller)[1]
        self.bytes -= size
        self.lanes -= len(attachment.lanes)
        for lane in attachment.lanes:
            self._loop.remove(lane)
        if not attachment.rest_s:
            attachment.close()
            return

        def free() -> None:
            self.resting_bytes -= size
            attachment.close()

        self.resting_bytes += size
        timer = threading.Timer(attachment.rest_s, self._loop.call, [free])
        timer.daemon = True
        timer.start()
