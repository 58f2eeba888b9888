"""The attention rank's end of `collective`: its forward pass sends and receives."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist

from afdserve.backends.base import Backend
from afdserve.errors import AfdError, ExchangeError, Refused
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.lane_messages import AttachCollective, Attached, Dispatch, Join
from afdserve.exchange.control.messages import Welcome
from afdserve.exchange.lane.base import (
    CHECK_INTERVAL_S,
    Lane,
    LaneContext,
    Routed,
    look_up,
    picks_by_shard,
)
from afdserve.exchange.lane.layout import rows_needing, sent_row
from afdserve.exchange.transports.base import AttentionEnd
from afdserve.exchange.transports.collective import groups
from afdserve.exchange.transports.collective.groups import Pair
from afdserve.exchange.transports.collective.packet import Buffers
from afdserve.exchange.transports.connection import Connection


class _Peer(NamedTuple):
    """One shard's FFN rank. The connection forgets its channel and welcome when it is lost."""

    connection: Connection
    channel: Channel
    welcome: Welcome
    pair: Pair


class _Asked(NamedTuple):
    peer: _Peer
    rows: torch.Tensor
    """The indices of those that it was sent."""
    answer: torch.Tensor
    sent: dist.Work
    received: dist.Work


class CollectiveLane(Lane):
    def __init__(self, context: LaneContext, number: int) -> None:
        super().__init__(context)
        self.number = number
        self.peers: list[_Peer] = []
        self._buffers: dict[Backend, Buffers] = {}
        self._asked: list[_Asked] = []
        self._sent_picks = 0

    @property
    def sent_picks(self) -> int:
        return self._sent_picks

    def add(self, peer: _Peer) -> None:
        """Peers share buffers, which is safe since the exchange ends when one is given up."""
        context, wire = self.context, peer.pair.backend
        self.peers.append(peer)
        if wire not in self._buffers:
            rows = context.capacity * min(context.shards, context.identity.top_k)
            self._buffers[wire] = Buffers(
                context.identity, rows, wire.device, fp8_rows=context.fp8_rows
            )

    def _as_sent(self, hidden: torch.Tensor) -> torch.Tensor:
        if not self.context.fp8_rows:
            return hidden
        from afdserve.exchange.lane.fp8_rows import quantise_rows

        dtype, size = sent_row(self.context.identity, fp8_rows=True)
        quantised = hidden.new_empty(len(hidden), size, dtype=dtype)
        quantise_rows(hidden, quantised, self.context.backend)
        return quantised

    def dispatch(self, layer: int, batch: Routed, rows: range) -> None:
        """On an accelerator this waits for the router, since the host chooses whom to send to."""
        self.context.check()
        part = slice(rows.start, rows.stop)
        picks = look_up(self.context.owners[layer], batch.ids[part])
        request = self._as_sent(batch.hidden[part]), picks, batch.weights[part]
        on_host = picks.numpy(force=True)
        self._sent_picks += sum(picks_by_shard(on_host, self.context.shards))
        needed = [np.flatnonzero(rows_needing(x.welcome.shard, on_host)) for x in self.peers]
        chosen = torch.from_numpy(np.concatenate(needed)).to(picks.device)
        staged = {wire: [x.to(wire.device) for x in (chosen, *request)] for wire in self._buffers}
        self._asked, first = [], 0
        for peer, count in zip(self.peers, map(len, needed), strict=True):
            own, buffers = slice(first, first + count), self._buffers[peer.pair.backend]
            if count:
                packet, (indices, *parts) = buffers.packet(count, first), staged[peer.pair.backend]
                for source, target in zip(parts, packet[1:], strict=True):
                    torch.index_select(source, 0, indices[own], out=target)
            try:
                if count:
                    sent, answer = peer.pair.send(packet.data), buffers.answer[own]
                    received = peer.pair.receive(answer.view(torch.uint8))
                    self._asked.append(_Asked(peer, chosen[own], answer, sent, received))
                if count or peer.welcome.follows_skips:
                    peer.channel.send(Dispatch(self.number, layer, count))
            except (RuntimeError, OSError) as error:
                raise ExchangeError(peer.connection.lost_for_good(error)) from None
            first += count

    def combine(self, out: torch.Tensor) -> None:
        total = torch.zeros_like(out, dtype=torch.float32)
        for peer, rows, answer, sent, received in self._asked:
            while not peer.connection.answers[self.number].acquire(timeout=CHECK_INTERVAL_S):
                self.context.check()
            while peer.pair.under_way(received):
                self.context.check()
            try:
                sent.wait()
                received.wait()
            except RuntimeError as error:
                raise ExchangeError(peer.connection.lost_for_good(error)) from None
            total.index_add_(0, rows, answer.to(out.device).float())
        out[:] = total


class End(AttentionEnd):
    def open_lane(self, context: LaneContext, number: int, slots: int, home: Backend) -> Lane:
        if slots != context.shards:
            raise Refused("The collective connector needs one FFN rank a shard. Drop the replicas.")
        return CollectiveLane(context, number)

    def attach(self, connection: Connection, lanes: Sequence[Lane]) -> Attached:
        context, timeout_s = lanes[0].context, self.config.recovery_timeout_s
        offer = AttachCollective(
            len(lanes), context.capacity, self.backend.name, timeout_s, fp8_rows=context.fp8_rows
        )
        return connection.offer(offer)

    def join(self, connections: Sequence[Connection], lanes: Sequence[Lane]) -> None:
        """One peer at a time, which is the other half of `Attachment.join`."""
        for connection in connections:
            try:
                self._meet(connection, cast(Sequence[CollectiveLane], lanes))
            except AfdError:
                raise
            except (RuntimeError, OSError) as error:
                cause = str(error).partition("\n")[0]
                raise ExchangeError(
                    f"Could not meet {connection} ({cause}). {groups.ADVICE}."
                ) from None

    def _meet(self, connection: Connection, lanes: Sequence[CollectiveLane]) -> None:
        channel, welcome, attached = connection.channel, connection.welcome, connection.attached
        if channel is None or welcome is None or attached is None:
            raise ExchangeError(connection.lost_for_good("it left during start-up"))
        own_host, its_host = channel.socket.getsockname()[0], channel.socket.getpeername()[0]
        channel.send(Join())
        store = groups.join_store(its_host, attached.store_port, groups.MEET_TIMEOUT)
        wire = groups.wire(self.backend, welcome.backend)
        timeout = groups.group_timeout(self.config.recovery_timeout_s)
        for lane in lanes:
            context = lane.context
            pair = Pair(
                store, lane.number, groups.ATTENTION, wire, own_host, timeout, context.check
            )
            lane.add(_Peer(connection, channel, welcome, pair))
