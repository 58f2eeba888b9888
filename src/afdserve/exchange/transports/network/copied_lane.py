"""An FFN rank's copy of a `network` lane, whose requests Python takes and answers."""

from afdserve.backends.cpu import host
from afdserve.errors import ProtocolError
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.lane_messages import Answered, Dispatch
from afdserve.exchange.lane.layout import LaneMemory, routing_bytes
from afdserve.exchange.lane.remote import AnnouncedLane, RankContext, Request
from afdserve.exchange.transports.network.fp8 import PackedRows
from afdserve.exchange.transports.network.payload import bytes_of


class CopiedLane(AnnouncedLane):
    def __init__(self, context: RankContext, number: int, copy: LaneMemory, channel: Channel):
        super().__init__(context, number, copy.tokens)
        self.copy, self.rows = copy, copy.rows(0, context.backend)
        self.incoming, *_, self.outgoing = copy.rows(0, host())
        """Where the rows arrive, and where the answer leaves from."""
        self.row_bytes, self.answer_bytes = self.incoming[0].nbytes, self.outgoing[0].nbytes
        self.routing = copy.routing(host())
        self._picks, self._weights = map(bytes_of, self.routing)
        self._channel = channel
        self._on_socket: tuple[memoryview, memoryview] | None = None
        self._request = Request(self, 0, 0, self.rows)
        self.is_busy = False

    @property
    def on_socket(self) -> bool:
        """Whether rows and answers follow their messages."""
        return self._on_socket is not None

    def use_socket(self) -> None:
        self._on_socket = bytes_of(self.incoming), bytes_of(self.outgoing)

    def room(self, header: Dispatch) -> list[memoryview]:
        """Check a header before anything that follows it is read."""
        tokens = header.tokens
        self.check(header.layer, tokens)
        if len(header.routing) != tokens * routing_bytes(self.context.identity):
            raise ProtocolError(f"{len(header.routing)} bytes of routing for {tokens} tokens")
        if self.is_busy:
            raise ProtocolError("a request came before the last one's answer")
        if not (tokens and self._on_socket):
            return []
        return [self._on_socket[0][: tokens * self.row_bytes]]

    def announce(self, header: Dispatch) -> None:
        half = len(header.routing) // 2
        self._picks[:half], self._weights[:half] = header.routing[:half], header.routing[half:]
        self.is_busy = header.tokens > 0
        super().announce(header)

    def take(self) -> Request | None:
        if (header := self._take_header()) is None:
            return None
        self._request.layer, self._request.tokens = header.layer, header.tokens
        return self._request

    def answered(self, request: Request) -> None:
        if request.tokens:
            self.is_busy, size = False, request.tokens * self.answer_bytes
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
        self.row_bytes = self.answer_bytes = self._packed_rows.row_bytes

    def take(self) -> Request | None:
        if (request := super().take()) is not None:
            self._packed_rows.unpack(self.rows.hidden[: request.tokens])
        return request

    def answered(self, request: Request) -> None:
        self._packed_answer.pack(self.rows.answer[: request.tokens])
        super().answered(request)
