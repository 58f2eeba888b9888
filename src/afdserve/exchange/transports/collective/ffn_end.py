"""The FFN rank's end of `collective`: it receives a packet for each header, and answers.

Whatever waits for the peer runs off the loop: meeting it, receiving over Gloo, and parting.
"""

import datetime
import os
import threading
import time

import torch
import torch.distributed as dist

from afdserve.backends.base import Backend
from afdserve.errors import Refused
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

PATIENCE = datetime.timedelta(seconds=30)
"""For a peer that has said it is meeting, or sending. Gloo waits five times as long for one that
gave its address and never connects, and nothing can end that wait."""


class ReceivedLane(AnnouncedLane):
    def __init__(
        self, context: RankContext, number: int, offer: Attach, wire: Backend, channel: Channel
    ) -> None:
        super().__init__(context, number, offer.tokens)
        self.pair: Pair | None = None
        self.met = threading.Event()
        self.polled = wire.polls_transfers
        self._wire, self._channel = wire, channel
        self._buffers = Buffers(
            context.identity, offer.tokens, wire.device, fp8_rows=offer.fp8_rows
        )
        self._beside_the_experts = context.backend.side_stream()
        """A transfer begins after the stream's earlier work, which may be another lane's batch."""
        self._arriving: tuple[Dispatch, dist.Work, float] | None = None
        self._sent: dist.Work | None = None

    def _rows(self, tokens: int) -> Rows:
        return Rows(*self._buffers.packet(tokens)[1:], self._buffers.answer[:tokens])

    def announce(self, header: Dispatch) -> None:
        """A transfer that cannot be polled is waited for here."""
        self.check(header.layer, header.tokens)
        if header.tokens and not self.polled:
            self.met.wait(PATIENCE.total_seconds())
            if (pair := self.pair) is None:
                raise ConnectionError("the peer sent rows without having met")
            try:
                if (sent := self._sent) is not None:
                    sent.wait(PATIENCE)
                pair.receive(self._buffers.packet(header.tokens).data).wait(PATIENCE)
            except RuntimeError as error:
                raise ConnectionError(error) from None
        super().announce(header)

    def take(self) -> Request | None:
        header = self._take_arrived() if self.polled else self._take_header()
        if header is None:
            return None
        with self._beside_the_experts():
            rows = Rows(*(x.to(self.context.backend.device) for x in self._rows(header.tokens)))
        return Request(self, header.layer, header.tokens, rows)

    def _take_arrived(self) -> Dispatch | None:
        if self.pair is None:
            return None
        if self._arriving is None:
            if (header := self._take_header()) is None or not header.tokens:
                return header
            if self._sent is not None:
                self._sent.wait()
            with self._beside_the_experts():
                work = self.pair.receive(self._buffers.packet(header.tokens).data)
            self._arriving = header, work, time.monotonic() + PATIENCE.total_seconds()
        header, work, deadline = self._arriving
        if self.pair.under_way(work):
            if time.monotonic() > deadline:
                raise TimeoutError(f"its rows did not arrive in {PATIENCE.total_seconds():g} s")
            return None
        self._arriving = None
        work.wait()
        return header

    def answered(self, request: Request) -> None:
        if request.tokens:
            assert self.pair is not None
            with self._beside_the_experts():
                answer = request.rows.answer.to(self._wire.device)
                self._sent = self.pair.send(answer.view(torch.uint8))
            self._channel.send(Answered(self.number))

    def part(self) -> None:
        pair, self.pair = self.pair, None
        if pair is not None:
            pair.abort()
        self._arriving = self._sent = None


class Meeting:
    """Makes the lanes' groups, at a store of its own. Closing that store ends any wait on it."""

    def __init__(self, own_host: str, lanes: list[ReceivedLane], wire: Backend, timeout_s: float):
        self._own_host, self._lanes, self._wire = own_host, lanes, wire
        if wire.polls_transfers:
            # By default torch ends the process over one group's error. 2 aborts only that group.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
        # A polled group's timeout is its watchdog's, which must never be the first to notice.
        self._timeout = groups.group_timeout(timeout_s) if wire.polls_transfers else PATIENCE
        self._listener = groups.listen_for_store(own_host)
        self.port: int = self._listener.getsockname()[1]
        self._server: dist.Store | None = None
        self._bind_thread = wire.stream_binder()
        self._lock = threading.Lock()
        self._closed = False

    def join(self) -> None:
        deadline = time.monotonic() + PATIENCE.total_seconds()

        def check() -> None:
            if self._closed or time.monotonic() > deadline:
                raise TimeoutError("the peer did not take part")

        try:
            self._bind_thread()
            with self._lock:
                check()
                self._server = groups.host_store(self._listener)
                store = groups.join_store(self._own_host, self.port, PATIENCE)
            for lane in self._lanes:
                arguments = self._wire, self._own_host, self._timeout, check
                lane.pair = Pair(store, lane.number, groups.FFN, *arguments)
                lane.met.set()
                lane.context.doorbell.ring()
            if self._closed:
                self._part()
        except (RuntimeError, OSError) as error:
            if not self._closed:
                cause = str(error).partition("\n")[0]
                raise Refused(f"the ranks did not meet ({cause}). {groups.ADVICE}") from None

    def close(self) -> None:
        self._closed = True
        threading.Thread(target=self._part, name="afd-part", daemon=True).start()

    def _part(self) -> None:
        self._bind_thread()
        with self._lock:
            for lane in self._lanes:
                lane.part()
            self._listener.close()
            self._server = None


class End(FfnEnd):
    def _open(self, message: Attach, channel: Channel) -> Attachment:
        assert isinstance(message, AttachCollective)
        wire = groups.wire(self.context.backend, message.backend)
        lanes = [
            ReceivedLane(self.context, number, message, wire, channel)
            for number in range(message.lanes)
        ]
        meeting = Meeting(channel.socket.getsockname()[0], lanes, wire, message.timeout_s)
        reply = Attached(wire.group_name, store_port=meeting.port)
        return Attachment(reply, lanes, meeting.close, join=meeting.join)
