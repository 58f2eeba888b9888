"""The lanes that an FFN rank serves, within its limits. Only the loop's thread comes here."""

from collections.abc import Callable

from afdserve.exchange import transports
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.lane_messages import Attach
from afdserve.exchange.control.messages import Caller
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.lane.remote import RankContext
from afdserve.exchange.transports.base import Attachment
from afdserve.exchange.transports.connection import NoRoom
from afdserve.ffn.loop import Loop


class Attachments:
    def __init__(self, context: RankContext, loop: Loop) -> None:
        self._context, self._loop = context, loop
        self._ends = {transport.name: transport.ffn_end(context) for transport in transports.ALL}
        self._open: dict[Caller, tuple[Attachment, int]] = {}
        self.lanes = self.bytes = self.resting_bytes = 0

    def open(
        self,
        caller: Caller,
        channel: Channel,
        message: Attach,
        on_error: Callable[[Exception], None],
    ) -> Attachment:
        # A rank that gave us up and came back: two lanes on one slot could overtake each other.
        if caller in self._open:
            self.close(caller, self._open[caller][0])
        size = message.lanes * LaneMemory.payload_bytes(self._context.identity, message.tokens, 1)
        self._check_limits(message, size)
        attachment = self._ends[message.transport].accept(message, channel)
        self._open[caller] = attachment, size
        self.lanes += message.lanes
        self.bytes += size
        for lane in attachment.lanes:
            self._loop.add(lane, on_error)
        return attachment

    def _check_limits(self, message: Attach, size: int) -> None:
        settings = self._context.settings
        if self.lanes + message.lanes > settings.max_lanes:
            raise NoRoom(
                f"it serves its limit of {settings.max_lanes} lanes. Raise max_lanes on it, or "
                "give this rank other FFN ranks"
            )
        idle = sum(end.idle_bytes(message) for end in self._ends.values())
        if self.bytes + idle + size > settings.max_lane_mib << 20:
            raise NoRoom(
                f"lanes of {size >> 20} MiB would take it past its limit of "
                f"{settings.max_lane_mib} MiB. Raise max_lane_mib on it, or lower lane_tokens"
            )

    def close(self, caller: Caller, attachment: Attachment) -> None:
        if caller not in self._open or self._open[caller][0] is not attachment:
            return
        self.bytes -= self._open.pop(caller)[1]
        self.lanes -= len(attachment.lanes)
        for lane in attachment.lanes:
            self._loop.remove(lane)
        attachment.close()
