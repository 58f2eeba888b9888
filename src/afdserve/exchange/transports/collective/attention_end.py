"""The `collective` transport: send and receive over one two-rank group for each lane and peer.

A receive is posted only after its header came over the control socket, so an idle rank waits on
no group and no group times out. The attention rank waits on the host, outside any graph, which
is what lets a lost peer end in an error instead of a hung device.
"""

import datetime
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from afdserve.attention.link import Link
from afdserve.errors import ExchangeError
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.messages import (
    Answered,
    AttachCollective,
    Attached,
    Identity,
    Join,
    Post,
)
from afdserve.exchange.lane.host import CHECK_INTERVAL_S, Lane
from afdserve.exchange.lane.layout import Rows, dtype_of, routing_bytes, row_bytes
from afdserve.exchange.lane.remote import Attachment, Inbox, Request, Station
from afdserve.exchange.transports.collective import groups
from afdserve.exchange.transports.collective.groups import Pair


class Packet(NamedTuple):
    """One message, `data`, and its parts."""

    data: torch.Tensor
    hidden: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def _packet_bytes(identity: Identity, tokens: int) -> int:
    return tokens * (row_bytes(identity) + routing_bytes(identity))


def _packet(buffer: torch.Tensor, identity: Identity, tokens: int) -> Packet:
    data = buffer[: _packet_bytes(identity, tokens)]
    cut = tokens * row_bytes(identity)
    ids, weights = data[cut:].view(torch.int32).view(2, tokens, identity.top_k)
    hidden = data[:cut].view(dtype_of(identity)).view(tokens, identity.hidden_size)
    return Packet(data, hidden, ids, weights.view(torch.float32))


def _buffers(identity: Identity, tokens: int, device: torch.device) -> list[torch.Tensor]:
    """Room for a packet and for an answer."""
    return [
        torch.empty(_packet_bytes(identity, tokens), dtype=torch.uint8, device=device),
        torch.empty(tokens, identity.hidden_size, dtype=dtype_of(identity), device=device),
    ]


class _Leg(NamedTuple):
    link: Link
    channel: Channel
    pair: Pair
    buffer: torch.Tensor
    answer: torch.Tensor


class CollectiveLane(Lane):
    def __init__(
        self,
        index: int,
        capacity: int,
        identity: Identity,
        device: torch.device,
        links: Sequence[tuple[Link, Pair]],
        check: Callable[[], None],
    ) -> None:
        self.capacity = capacity
        self._index, self._identity, self._check = index, identity, check
        self._legs = []
        for link, pair in links:
            assert link.welcome is not None and link.channel is not None
            wire = groups.wire_device(device, link.welcome.device_type)
            self._legs.append(_Leg(link, link.channel, pair, *_buffers(identity, capacity, wire)))
        self._works: list[tuple[dist.Work, dist.Work]] = []

    def post(
        self,
        layer: int,
        hidden: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        rows: range,
    ) -> None:
        self._check()
        count, part = len(rows), slice(rows.start, rows.stop)
        self._works = []
        packets: dict[torch.device, Packet] = {}
        for leg in self._legs:
            if leg.buffer.device not in packets:
                packet = packets[leg.buffer.device] = _packet(leg.buffer, self._identity, count)
                for target, source in zip(packet[1:], (hidden, ids, weights), strict=True):
                    target.copy_(source[part])
            try:
                sent = leg.pair.send(packets[leg.buffer.device].data)
                self._works.append((sent, leg.pair.receive(leg.answer[:count].view(torch.uint8))))
                leg.channel.send(Post(self._index, layer, count))
            except (RuntimeError, OSError) as error:
                raise ExchangeError(leg.link.lost_for_good(error)) from None

    def wait(self, out: torch.Tensor) -> None:
        total: torch.Tensor | None = None
        for leg, (sent, received) in zip(self._legs, self._works, strict=True):
            while not leg.link.answers[self._index].acquire(timeout=CHECK_INTERVAL_S):
                self._check()
            while leg.pair.under_way(received):
                self._check()
            try:
                sent.wait()
                received.wait()
            except RuntimeError as error:
                raise ExchangeError(leg.link.lost_for_good(error)) from None
            answer = leg.answer[: len(out)].to(out.device)
            total = answer if total is None else total.float() + answer
        assert total is not None
        out.copy_(total)


def join_pairs(link: Link, lanes: int, device: torch.device, timeout_s: float) -> list[Pair]:
    """The attention rank's half of `Attachment.connect`."""
    assert link.welcome is not None and link.channel is not None and link.attached is not None
    link.channel.send(Join())
    sock = link.channel.socket
    store = groups.join_store(sock.getpeername()[0], link.attached.store_port)
    wire = groups.wire_device(device, link.welcome.device_type)
    return [
        Pair(store, lane, groups.ATTENTION, wire, sock.getsockname()[0], timeout_s)
        for lane in range(lanes)
    ]


class CollectiveInbox(Inbox):
    def __init__(
        self, station: Station, lane: int, capacity: int, wire: torch.device, channel: Channel
    ) -> None:
        super().__init__(station, lane, capacity)
        self.pair: Pair | None = None
        self.polled = wire.type != "cpu"
        self._wire, self._channel = wire, channel
        self._buffer, self._answer = _buffers(station.identity, capacity, wire)
        self._header: Post | None = None
        self._arriving: tuple[Post, Packet, dist.Work] | None = None
        self._sent: dist.Work | None = None

    def posted(self, post: Post) -> None:
        self.check(post.layer, post.tokens)
        self._header = post
        self.station.doorbell.ring()

    def _finish(self, work: dist.Work) -> None:
        if self.polled:
            work.wait()
        else:
            work.wait(datetime.timedelta(seconds=self.station.settings.peer_timeout_s))

    def take(self) -> Request | None:
        if self.pair is None:
            return None
        if self._header is not None:
            post, self._header = self._header, None
            if self._sent is not None:
                self._finish(self._sent)
            packet = _packet(self._buffer, self.station.identity, post.tokens)
            self._arriving = post, packet, self.pair.receive(packet.data)
        if self._arriving is None or self.pair.under_way(self._arriving[2]):
            return None
        (post, packet, work), self._arriving = self._arriving, None
        self._finish(work)
        rows = Rows(packet.hidden, packet.ids, packet.weights, self._answer[: post.tokens])
        if self.station.device.type == "cuda" and self._wire.type == "cpu":
            rows = Rows(*(part.to(self.station.device) for part in rows))
        return Request(self, post.layer, post.tokens, rows)

    def answered(self, request: Request) -> None:
        assert self.pair is not None
        self._sent = self.pair.send(request.rows.answer.to(self._wire).view(torch.uint8))
        self._channel.send(Answered(self.lane))


def accept(station: Station, message: AttachCollective, channel: Channel) -> Attachment:
    wire = groups.wire_device(station.device, message.device_type)
    host = channel.socket.getsockname()[0]
    store = groups.host_store(host)
    inboxes = [
        CollectiveInbox(station, lane, message.tokens, wire, channel)
        for lane in range(message.lanes)
    ]

    def connect() -> None:
        for inbox in inboxes:
            inbox.pair = Pair(store, inbox.lane, groups.FFN, wire, host, message.timeout_s)

    def close() -> None:
        for inbox in inboxes:
            if inbox.pair is not None:
                inbox.pair.abort()
                inbox.pair = None

    reply = Attached(groups.BACKENDS[wire.type], store_port=store.port)
    return Attachment(reply, list(inboxes), close, connect=connect)
