"""The FFN rank's end of `collective`: it receives a packet for each header, and answers."""

import datetime

import torch
import torch.distributed as dist

from afdserve.backends.base import Backend
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.lane_messages import (
    Answered,
    Attach,
    AttachCollective,
    Attached,
    Dispatch,
)
from afdserve.exchange.lane.layout import Rows
from afdserve.exchange.lane.remote import AnnouncedLane, RankContext, Request
from afdserve.exchange.transports.base import Attachment, FfnEnd
from afdserve.exchange.transports.collective import groups
from afdserve.exchange.transports.collective.groups import Pair
from afdserve.exchange.transports.collective.packet import Buffers


class ReceivedLane(AnnouncedLane):
    def __init__(
        self, context: RankContext, number: int, capacity: int, wire: Backend, channel: Channel
    ) -> None:
        super().__init__(context, number, capacity)
        self.pair: Pair | None = None
        self.polled = wire.polls_transfers
        self._wire, self._channel = wire, channel
        self._buffers = Buffers(context.identity, capacity, wire.device)
        self._arriving: tuple[Dispatch, dist.Work] | None = None
        self._sent: dist.Work | None = None

    def _finish(self, work: dist.Work) -> None:
        if self.polled:
            work.wait()
        else:
            work.wait(datetime.timedelta(seconds=self.context.settings.peer_timeout_s))

    def _rows(self, tokens: int) -> Rows:
        return Rows(*self._buffers.packet(tokens)[1:], self._buffers.answer[:tokens])

    def take(self) -> Request | None:
        if self.pair is None:
            return None
        if self._arriving is None and (header := self._take_header()) is not None:
            if not header.tokens:
                return Request(self, header.layer, 0, self._rows(0))
            if self._sent is not None:
                self._finish(self._sent)
            self._arriving = header, self.pair.receive(self._buffers.packet(header.tokens).data)
        if self._arriving is None or self.pair.under_way(self._arriving[1]):
            return None
        (header, work), self._arriving = self._arriving, None
        self._finish(work)
        rows = Rows(*(part.to(self.context.backend.device) for part in self._rows(header.tokens)))
        return Request(self, header.layer, header.tokens, rows)

    def answered(self, request: Request) -> None:
        assert self.pair is not None
        if request.tokens:
            self._sent = self.pair.send(request.rows.answer.to(self._wire.device).view(torch.uint8))
            self._channel.send(Answered(self.number))


class End(FfnEnd):
    def accept(self, message: Attach, channel: Channel) -> Attachment:
        assert isinstance(message, AttachCollective)
        wire = groups.wire(self.context.backend, message.backend)
        own_host = channel.socket.getsockname()[0]
        store = groups.host_store(own_host)
        lanes = [
            ReceivedLane(self.context, number, message.tokens, wire, channel)
            for number in range(message.lanes)
        ]

        def join() -> None:
            for lane in lanes:
                lane.pair = Pair(store, lane.number, groups.FFN, wire, own_host, message.timeout_s)

        def close() -> None:
            for lane in lanes:
                if lane.pair is not None:
                    lane.pair.abort()
                    lane.pair = None

        return Attachment(Attached(wire.group_name, store_port=store.port), lanes, close, join=join)
