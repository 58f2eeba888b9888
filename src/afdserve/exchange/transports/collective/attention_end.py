"""The attention rank's end of `collective`: its forward pass sends and receives."""

from collections.abc import Sequence
from typing import NamedTuple, cast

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
from afdserve.exchange.transports.base import AttentionEnd
from afdserve.exchange.transports.collective import groups
from afdserve.exchange.transports.collective.groups import Pair
from afdserve.exchange.transports.collective.packet import Buffers, Packet
from afdserve.exchange.transports.connection import Connection


class _Peer(NamedTuple):
    """One shard's FFN rank. The connection forgets its channel and welcome when it is lost."""

    connection: Connection
    channel: Channel
    welcome: Welcome
    pair: Pair
    buffers: Buffers


class CollectiveLane(Lane):
    def __init__(self, context: LaneContext, number: int) -> None:
        super().__init__(context)
        self.number = number
        self.peers: list[_Peer] = []
        self._asked: list[tuple[_Peer, dist.Work, dist.Work]] = []
        self._sent_picks = 0

    @property
    def sent_picks(self) -> int:
        return self._sent_picks

    def dispatch(self, layer: int, batch: Routed, rows: range) -> None:
        """On an accelerator this waits for the router, since the host chooses whom to send to."""
        self.context.check()
        count, part = len(rows), slice(rows.start, rows.stop)
        picks = look_up(self.context.owners[layer], batch.ids[part])
        owned = picks_by_shard(picks.numpy(force=True), self.context.shards)
        self._sent_picks += sum(owned)
        self._asked = []
        packets: dict[Backend, Packet] = {}
        for peer in self.peers:
            asked, wire = owned[peer.welcome.shard] > 0, peer.pair.backend
            if asked and wire not in packets:
                packet = packets[wire] = peer.buffers.packet(count)
                packet.hidden.copy_(batch.hidden[part])
                packet.picks.copy_(picks)
                packet.weights.copy_(batch.weights[part])
            try:
                if asked:
                    sent = peer.pair.send(packets[wire].data)
                    received = peer.pair.receive(peer.buffers.answer[:count].view(torch.uint8))
                    self._asked.append((peer, sent, received))
                if asked or peer.welcome.follows_skips:
                    peer.channel.send(Dispatch(self.number, layer, count * asked))
            except (RuntimeError, OSError) as error:
                raise ExchangeError(peer.connection.lost_for_good(error)) from None

    def combine(self, out: torch.Tensor) -> None:
        total: torch.Tensor | None = None
        for peer, sent, received in self._asked:
            while not peer.connection.answers[self.number].acquire(timeout=CHECK_INTERVAL_S):
                self.context.check()
            while peer.pair.under_way(received):
                self.context.check()
            try:
                sent.wait()
                received.wait()
            except RuntimeError as error:
                raise ExchangeError(peer.connection.lost_for_good(error)) from None
            answer = peer.buffers.answer[: len(out)].to(out.device)
            total = answer if total is None else total.float() + answer
        out[:] = 0 if total is None else total


class End(AttentionEnd):
    def open_lane(self, context: LaneContext, number: int, slots: int, home: Backend) -> Lane:
        if slots != context.shards:
            raise Refused("The collective connector needs one FFN rank a shard. Drop the replicas.")
        return CollectiveLane(context, number)

    def attach(self, connection: Connection, lanes: Sequence[Lane]) -> Attached:
        capacity, timeout_s = lanes[0].context.capacity, self.config.recovery_timeout_s
        return connection.offer(
            AttachCollective(len(lanes), capacity, self.backend.name, timeout_s)
        )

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
            buffers = Buffers(self.identity, context.capacity, wire.device)
            lane.peers.append(_Peer(connection, channel, welcome, pair, buffers))
