"""The FFN rank's end of `local`: it maps the lanes, and reads and writes them in place."""

import contextlib

from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.lane_messages import Attach, Attached, AttachLocal
from afdserve.exchange.lane import layout
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.lane.remote import RankContext, RemoteLane, Request, Words
from afdserve.exchange.transports.base import Attachment, FfnEnd
from afdserve.exchange.transports.local.descriptors import open_lanes


class MappedLane(RemoteLane):
    def __init__(
        self, context: RankContext, number: int, memory: LaneMemory, doorbell: Doorbell,
        message: AttachLocal,
    ) -> None:  # fmt: skip
        super().__init__(context, number, memory.tokens)
        self.polled = not message.rings
        self._memory, self._doorbell = memory, doorbell
        self._shard, self._slot = context.shard, message.slot
        # One object for every request: a GPU stands idle while they are taken.
        self._request = Request(self, 0, 0, memory.rows(self._slot, context.backend))
        words = Words.of(memory, self._shard, self._slot, -1 if self.polled else doorbell.fd)
        self.mapped = words, self._request.rows

    def take(self) -> Request | None:
        word = self._memory.unanswered(self._shard, self._slot)
        if word is None:
            return None
        request = self._request
        request.stamp = word
        request.layer, request.tokens = layout.layer_of(word), layout.tokens_of(word)
        self.check(request.layer, request.tokens)
        return request

    def answered(self, request: Request) -> None:
        self._memory.mark_answered(self._shard, self._slot, request.stamp)
        if request.tokens and not self.polled:
            self._doorbell.ring()

    def follow(self, wanted: bool) -> None:
        self._memory.follows[self._slot] = wanted

    def close(self) -> None:
        """The request refers back to this lane, which would keep its memory mapped."""
        del self._request, self.mapped


class End(FfnEnd):
    def _open(self, message: Attach, channel: Channel) -> Attachment:
        assert isinstance(message, AttachLocal)
        context, lanes = self.context, []
        with contextlib.ExitStack() as cleanup:
            opened = open_lanes(message, channel, context.identity, context.backend, cleanup)
            for number, (memory, doorbell) in enumerate(opened):
                lanes.append(MappedLane(context, number, memory, doorbell, message))
                cleanup.callback(lanes[-1].close)
            reply = Attached("CUDA IPC" if message.payload_on_device else "shared memory")
            return Attachment(reply, lanes, cleanup.pop_all().close, [context.doorbell.fd])
