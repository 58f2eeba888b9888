"""The lanes that an FFN rank serves, within its limits. Only the loop's thread comes here."""

from collections.abc import Callable

from afdserve.errors import Refused
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.messages import (
    Attach,
    AttachCollective,
    AttachLocal,
    AttachNetwork,
    Caller,
)
from afdserve.exchange.lane.layout import Mailbox
from afdserve.exchange.lane.remote import Attachment, Station
from afdserve.exchange.transports.collective import attention_end as collective
from afdserve.exchange.transports.local import ffn_end as local
from afdserve.exchange.transports.network.ffn_end import Mirrors
from afdserve.ffn.loop import Loop


class Attachments:
    def __init__(self, station: Station, loop: Loop) -> None:
        self._station, self._loop = station, loop
        self._mirrors = Mirrors(station)
        self._open: dict[Caller, tuple[Attachment, int]] = {}
        self.lanes = self.bytes = 0

    def open(
        self,
        caller: Caller,
        channel: Channel,
        message: Attach,
        on_error: Callable[[Exception], None],
    ) -> Attachment:
        # A rank that gave us up and came back: two inboxes on one slot could overtake each other.
        if caller in self._open:
            self.close(caller, self._open[caller][0])
        size = message.lanes * Mailbox.payload_bytes(self._station.identity, message.tokens, 1)
        self._check_limits(message, size)
        if isinstance(message, AttachLocal):
            descriptors = channel.descriptors(local.DESCRIPTORS_PER_LANE * message.lanes)
            attachment = local.accept(self._station, message, descriptors)
        elif isinstance(message, AttachNetwork):
            attachment = self._mirrors.accept(message, channel)
        else:
            assert isinstance(message, AttachCollective)
            attachment = collective.accept(self._station, message, channel)
        self._open[caller] = attachment, size
        self.lanes += message.lanes
        self.bytes += size
        for inbox in attachment.inboxes:
            self._loop.add(inbox, on_error)
        return attachment

    def _check_limits(self, message: Attach, size: int) -> None:
        settings = self._station.settings
        if self.lanes + message.lanes > settings.max_lanes:
            raise Refused(
                f"it serves its limit of {settings.max_lanes} lanes. Raise max_lanes on it, or "
                "give this rank other FFN ranks"
            )
        reusable = message.tokens if isinstance(message, AttachNetwork) else None
        if self.bytes + self._mirrors.idle_bytes(reusable) + size > settings.max_lane_mib << 20:
            raise Refused(
                f"lanes of {size >> 20} MiB would take it past its limit of "
                f"{settings.max_lane_mib} MiB. Raise max_lane_mib on it, or lower lane_tokens"
            )

    def close(self, caller: Caller, attachment: Attachment) -> None:
        if caller not in self._open or self._open[caller][0] is not attachment:
            return
        self.bytes -= self._open.pop(caller)[1]
        self.lanes -= len(attachment.inboxes)
        for inbox in attachment.inboxes:
            self._loop.remove(inbox)
        attachment.close()
