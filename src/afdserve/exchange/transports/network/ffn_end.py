"""The FFN rank's end of `network`.

The FFN rank keeps a copy of each lane and is passive in NIXL: the relay writes the needed rows
into the copy, sends Dispatch, and reads the answer back after Answered. So a remote FFN rank
never touches an attention rank's memory, however late it is.
"""

import time

import numpy as np

from afdserve.backends.cpu import host
from afdserve.errors import ProtocolError
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.lane_messages import (
    Answered,
    Attach,
    Attached,
    AttachNetwork,
    Dispatch,
)
from afdserve.exchange.lane.layout import LaneMemory, routing_bytes
from afdserve.exchange.lane.remote import AnnouncedLane, RankContext, Request
from afdserve.exchange.transports.base import Attachment, FfnEnd
from afdserve.exchange.transports.network.fp8 import PackedRows
from afdserve.exchange.transports.network.nixl_agent import Agent, memory_for

QUARANTINE_S = 60.0


class CopiedLane(AnnouncedLane):
    def __init__(self, context: RankContext, number: int, copy: LaneMemory, channel: Channel):
        super().__init__(context, number, copy.tokens)
        self.rows = copy.rows(0, context.backend)
        hidden, answer = copy.matrices(host())
        self.buffers = (hidden.data_ptr(), answer.data_ptr())
        """Where the relay writes the rows, and where it reads the answer."""
        self._picks, self._weights = (part.numpy() for part in copy.routing(host()))
        self._channel = channel

    def announce(self, header: Dispatch) -> None:
        self.check(header.layer, header.tokens)
        identity, tokens = self.context.identity, header.tokens
        if len(header.routing) != tokens * routing_bytes(identity):
            raise ProtocolError(f"{len(header.routing)} bytes of routing for {tokens} tokens")
        picks, weights = np.frombuffer(header.routing, np.int32).reshape(2, tokens, identity.top_k)
        self._picks[:tokens] = picks
        self._weights[:tokens] = weights.view(np.float32)
        super().announce(header)

    def take(self) -> Request | None:
        header = self._take_header()
        return None if header is None else Request(self, header.layer, header.tokens, self.rows)

    def answered(self, request: Request) -> None:
        if request.tokens:
            self._channel.send(Answered(self.number))


class Fp8Lane(CopiedLane):
    """Packed rows cost no memory: they borrow the copy's matrix that is not in use."""

    def __init__(self, context: RankContext, number: int, copy: LaneMemory, channel: Channel):
        super().__init__(context, number, copy, channel)
        self._incoming = PackedRows(self.rows.answer, *self.rows.answer.shape)
        self._outgoing = PackedRows(self.rows.hidden, *self.rows.hidden.shape)
        self.buffers = self.buffers[::-1]

    def take(self) -> Request | None:
        if (request := super().take()) is not None:
            self._incoming.unpack(self.rows.hidden[: request.tokens])
        return request

    def answered(self, request: Request) -> None:
        self._outgoing.pack(self.rows.answer[: request.tokens])
        super().answered(request)


class End(FfnEnd):
    """Copies are never freed, and rest before reuse: a lost peer's write may still arrive."""

    def __init__(self, context: RankContext) -> None:
        super().__init__(context)
        self._agent: Agent | None = None
        self._resting: list[tuple[float, LaneMemory]] = []

    def idle_bytes(self, message: Attach) -> int:
        now, fitting = time.monotonic(), isinstance(message, AttachNetwork) and message.tokens
        idle = [copy for at, copy in self._resting if at > now or copy.tokens != fitting]
        return sum(copy.payload.size for copy in idle)

    def _copy(self, agent: Agent, tokens: int) -> LaneMemory:
        for entry in self._resting:
            if entry[0] < time.monotonic() and entry[1].tokens == tokens:
                self._resting.remove(entry)
                return entry[1]
        context = self.context
        copy = LaneMemory.allocate(context.identity, tokens, 1, memory_for(context.backend))
        # UCX pins host memory that is not pinned yet, and nobody can pin it a second time.
        copy.matrices(context.backend)
        agent.register(copy.payload.data)
        return copy

    def accept(self, message: Attach, channel: Channel) -> Attachment:
        assert isinstance(message, AttachNetwork)
        context, address = self.context, channel.socket.getsockname()[0]
        if self._agent is None:
            self._agent = Agent(context.settings.network_interface, address, passive=True)
        self._agent.check_serves(address)
        copies = [self._copy(self._agent, message.tokens) for _ in range(message.lanes)]
        kind = Fp8Lane if message.fp8 else CopiedLane
        lanes = [kind(context, number, copy, channel) for number, copy in enumerate(copies)]
        reply = Attached(
            "NIXL over UCX, FP8 payload" if message.fp8 else "NIXL over UCX",
            agent=self._agent.describe([copy.payload.data for copy in copies]),
            buffers=[lane.buffers for lane in lanes],
            device_index=copies[0].payload.data.device.index,
            fp8=message.fp8,
        )

        def close() -> None:
            self._resting += [(time.monotonic() + QUARANTINE_S, copy) for copy in copies]

        return Attachment(reply, lanes, close)
