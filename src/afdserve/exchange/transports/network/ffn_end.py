"""The FFN rank's end of `network`. It keeps a copy of each lane, of the rows that it needs.

Over TCP the connection's thread reads them into the copy, and the answer follows its Answered.
With NIXL the FFN rank is passive: the relay writes the rows, sends Dispatch, and reads the answer
after Answered. Either way it never touches an attention rank's memory, however late it is.
"""

import contextlib
from collections import deque

from afdserve.backends.cpu import host
from afdserve.backends.memory import HostRegion, Region
from afdserve.errors import ProtocolError, Refused
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.fields import Message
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
from afdserve.exchange.transports.network import rdma
from afdserve.exchange.transports.network.fp8 import PackedRows
from afdserve.exchange.transports.network.nixl_agent import Agent
from afdserve.exchange.transports.network.payload import bytes_of

QUARANTINE_S = 60.0
"""How long a copy that NIXL could write outlives its link: a lost peer's write may still arrive."""
MAX_HOLLOW_COPIES = 1024


class CopiedLane(AnnouncedLane):
    def __init__(self, context: RankContext, number: int, copy: LaneMemory, channel: Channel):
        super().__init__(context, number, copy.tokens)
        self.rows = copy.rows(0, context.backend)
        self.incoming, *_, self.outgoing = copy.rows(0, host())
        """Where the rows arrive, and where the answer leaves from."""
        self._row_bytes, self._answer_bytes = self.incoming[0].nbytes, self.outgoing[0].nbytes
        self._picks, self._weights = map(bytes_of, copy.routing(host()))
        self._channel = channel
        self._on_socket: tuple[memoryview, memoryview] | None = None
        self._request = Request(self, 0, 0, self.rows)
        self._busy = False

    def use_socket(self) -> None:
        self._on_socket = bytes_of(self.incoming), bytes_of(self.outgoing)

    def room(self, header: Dispatch) -> list[memoryview]:
        """Check a header before anything that follows it is read."""
        tokens = header.tokens
        self.check(header.layer, tokens)
        if len(header.routing) != tokens * routing_bytes(self.context.identity):
            raise ProtocolError(f"{len(header.routing)} bytes of routing for {tokens} tokens")
        if self._busy:
            raise ProtocolError("a request came before the last one's answer")
        if not (tokens and self._on_socket):
            return []
        return [self._on_socket[0][: tokens * self._row_bytes]]

    def announce(self, header: Dispatch) -> None:
        half = len(header.routing) // 2
        self._picks[:half], self._weights[:half] = header.routing[:half], header.routing[half:]
        self._busy = header.tokens > 0
        super().announce(header)

    def take(self) -> Request | None:
        if (header := self._take_header()) is None:
            return None
        self._request.layer, self._request.tokens = header.layer, header.tokens
        return self._request

    def answered(self, request: Request) -> None:
        if request.tokens:
            self._busy, size = False, request.tokens * self._answer_bytes
            rows = [self._on_socket[1][:size]] if self._on_socket else []
            self._channel.send(Answered(self.number), rows=rows)

    def close(self) -> None:
        """The request refers back to this lane, which would keep its memory mapped."""
        del self._request


class Fp8Lane(CopiedLane):
    """Packed rows cost no memory: they borrow the copy's matrix that is not in use."""

    def __init__(self, context: RankContext, number: int, copy: LaneMemory, channel: Channel):
        super().__init__(context, number, copy, channel)
        self._packed_rows = PackedRows(self.rows.answer, *self.rows.answer.shape)
        self._packed_answer = PackedRows(self.rows.hidden, *self.rows.hidden.shape)
        self.incoming, self.outgoing = self.outgoing, self.incoming
        self._row_bytes = self._answer_bytes = self._packed_rows.row_bytes

    def take(self) -> Request | None:
        if (request := super().take()) is not None:
            self._packed_rows.unpack(self.rows.hidden[: request.tokens])
        return request

    def answered(self, request: Request) -> None:
        self._packed_answer.pack(self.rows.answer[: request.tokens])
        super().answered(request)


class End(FfnEnd):
    def __init__(self, context: RankContext) -> None:
        super().__init__(context)
        self._agent: Agent | None = None
        self._hollow: deque[HostRegion] = deque(maxlen=MAX_HOLLOW_COPIES)

    def _open(self, message: Attach, channel: Channel) -> Attachment:
        assert isinstance(message, AttachNetwork)
        context, address = self.context, channel.socket.getsockname()[0]
        by_rdma = message.rdma and rdma.offered(address, context.settings)
        if message.nixl and not by_rdma and (own := context.settings.network_backend) != "nixl":
            raise Refused(
                f'its network_backend is "{own}", so it takes no NIXL over TCP, with which one '
                'tenant could abort it. Set "auto" on the attention ranks, or "nixl" on it too'
            )
        agent = self._agent_at(address) if by_rdma or message.nixl else None
        home, kind = context.backend if by_rdma else host(), Fp8Lane if message.fp8 else CopiedLane
        lanes: list[CopiedLane] = []
        payloads = []

        def room_for(header: Message) -> list[memoryview]:
            if isinstance(header, Dispatch) and header.lane < len(lanes):
                return lanes[header.lane].room(header)
            return []

        with contextlib.ExitStack() as cleanup:
            for number in range(message.lanes):
                copy = LaneMemory.allocate(
                    context.identity, message.tokens, 1, home, fp8_rows=message.fp8_rows
                )
                if agent is not None:
                    cleanup.callback(self._keep_address, copy.payload)
                for region in (copy.control, copy.payload):
                    cleanup.callback(region.close)
                    region.close_descriptor()
                # This pins it, before UCX would: nobody can pin memory a second time.
                lanes.append(lane := kind(context, number, copy, channel))
                cleanup.callback(lane.close)
                if agent is None:
                    lane.use_socket()
                else:
                    cleanup.callback(agent.register(copy.payload.data))
                    payloads.append(copy.payload.data)
            way = "TCP" if agent is None else "NIXL over RDMA" if by_rdma else "NIXL over TCP"
            reply = Attached(f"{way}, FP8 payload" if message.fp8 else way, rdma=by_rdma)
            if agent is not None:
                reply.agent, reply.device_index = agent.describe(payloads), payloads[0].device.index
                reply.buffers = [(x.incoming.data_ptr(), x.outgoing.data_ptr()) for x in lanes]
            channel.room_for = room_for
            rest_s = 0.0 if agent is None else QUARANTINE_S
            return Attachment(reply, lanes, cleanup.pop_all().close, rest_s=rest_s)

    def _agent_at(self, address: str) -> Agent:
        if self._agent is None:
            self._agent = Agent(self.context.settings.network_interface, address, passive=True)
        self._agent.check_serves(address)
        return self._agent

    def _keep_address(self, region: Region) -> None:
        """Over TCP, UCX would still perform a write that is later than any rest."""
        if isinstance(region, HostRegion):
            region.free_pages()
            self._hollow.append(region)
