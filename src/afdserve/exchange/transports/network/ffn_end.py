"""The FFN rank's half of the `network` transport; relay.py is the attention rank's.

The FFN rank keeps a mirror of each remote lane and is passive in NIXL: the relay writes the
needed rows into the mirror, sends Post, and reads the answer back after Answered. So a remote
FFN rank never touches an attention rank's memory, however late it is.
"""

import time

import numpy as np

from afdserve.errors import ProtocolError
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.messages import Answered, Attached, AttachNetwork, Post
from afdserve.exchange.lane.layout import Mailbox, routing_bytes
from afdserve.exchange.lane.remote import Attachment, Inbox, Request, Station
from afdserve.exchange.transports.network.fp8 import PackedRows
from afdserve.exchange.transports.network.nixl_agent import Agent, memory_for
from afdserve.exchange.transports.network.relayed_lane import CPU

QUARANTINE_S = 60.0


class NetworkInbox(Inbox):
    def __init__(self, station: Station, lane: int, mirror: Mailbox, channel: Channel) -> None:
        super().__init__(station, lane, mirror.tokens)
        self.rows = mirror.rows(0, station.device)
        hidden, answer = mirror.matrices(CPU)
        self.buffers = (hidden.data_ptr(), answer.data_ptr())
        """Where the relay writes the rows, and where it reads the answer."""
        self._ids, self._weights = (part.numpy() for part in mirror.routing(CPU))
        self._channel = channel
        self._request: Request | None = None

    def posted(self, post: Post) -> None:
        self.check(post.layer, post.tokens)
        top_k = self.station.identity.top_k
        if len(post.routing) != post.tokens * routing_bytes(self.station.identity):
            raise ProtocolError(f"{len(post.routing)} bytes of routing for {post.tokens} tokens")
        ids, weights = np.frombuffer(post.routing, np.int32).reshape(2, post.tokens, top_k)
        self._ids[: post.tokens] = ids
        self._weights[: post.tokens] = weights.view(np.float32)
        self._request = Request(self, post.layer, post.tokens, self.rows)
        self.station.doorbell.ring()

    def take(self) -> Request | None:
        request = self._request
        if request is not None:
            self._request = None
        return request

    def answered(self, request: Request) -> None:
        self._channel.send(Answered(self.lane))


class Fp8Inbox(NetworkInbox):
    """Packed rows cost no memory: they borrow the mirror's matrix that is not in use."""

    def __init__(self, station: Station, lane: int, mirror: Mailbox, channel: Channel) -> None:
        super().__init__(station, lane, mirror, channel)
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


class Mirrors:
    """Mirrors are never freed, and rest before reuse: a lost peer's write may still arrive."""

    def __init__(self, station: Station) -> None:
        self._station = station
        self._agent: Agent | None = None
        self._resting: list[tuple[float, Mailbox]] = []

    def idle_bytes(self, wanted_tokens: int | None) -> int:
        """Memory held by mirrors that have no peer, and cannot now serve lanes of that size."""
        now = time.monotonic()
        idle = [box for at, box in self._resting if at > now or box.tokens != wanted_tokens]
        return sum(box.payload.size for box in idle)

    def _mirror(self, agent: Agent, tokens: int) -> Mailbox:
        for entry in self._resting:
            if entry[0] < time.monotonic() and entry[1].tokens == tokens:
                self._resting.remove(entry)
                return entry[1]
        station = self._station
        mirror = Mailbox.allocate(station.identity, tokens, 1, memory_for(station.device))
        # UCX pins host memory that is not pinned yet, and nobody can pin it a second time.
        mirror.matrices(station.device)
        agent.register(mirror.payload.data)
        return mirror

    def accept(self, message: AttachNetwork, channel: Channel) -> Attachment:
        station, address = self._station, channel.socket.getsockname()[0]
        if self._agent is None:
            self._agent = Agent(station.settings.network_interface, address, passive=True)
        self._agent.check_serves(address)
        mirrors = [self._mirror(self._agent, message.tokens) for _ in range(message.lanes)]
        kind = Fp8Inbox if message.fp8 else NetworkInbox
        inboxes = [kind(station, lane, box, channel) for lane, box in enumerate(mirrors)]
        reply = Attached(
            "NIXL over UCX, FP8 payload" if message.fp8 else "NIXL over UCX",
            agent=self._agent.describe([mirror.payload.data for mirror in mirrors]),
            buffers=[inbox.buffers for inbox in inboxes],
            device_index=mirrors[0].payload.data.device.index,
            fp8=message.fp8,
        )

        def close() -> None:
            self._resting += [(time.monotonic() + QUARANTINE_S, mirror) for mirror in mirrors]

        return Attachment(reply, list(inboxes), close)
