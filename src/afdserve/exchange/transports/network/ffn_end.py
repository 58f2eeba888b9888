"""The FFN rank's end of `network`. It keeps a copy of each lane, of the rows that it needs.

Over TCP the connection's thread reads them into the copy, and the answer follows its Answered.
With NIXL the FFN rank is passive: the relay writes the rows, sends Dispatch, and reads the answer
after Answered. Either way it never touches an attention rank's memory, however late it is.
"""

import contextlib
from collections import deque

from afdserve.backends.cpu import host
from afdserve.backends.memory import HostRegion, Region
from afdserve.errors import Refused
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.fields import Message
from afdserve.exchange.control.lane_messages import (
    Attach,
    Attached,
    AttachNetwork,
    Dispatch,
)
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.lane.remote import RankContext
from afdserve.exchange.transports.base import Attachment, FfnEnd
from afdserve.exchange.transports.network import rdma
from afdserve.exchange.transports.network.compiled_link import CompiledLink
from afdserve.exchange.transports.network.copied_lane import CopiedLane, Fp8Lane
from afdserve.exchange.transports.network.nixl_agent import Agent

QUARANTINE_S = 60.0
"""How long a copy that NIXL could write outlives its link: a lost peer's write may still arrive."""
MAX_HOLLOW_COPIES = 1024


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
            packs_on_device = message.fp8 and lanes[0].copy.on_device
            in_c = context.is_compiled and not packs_on_device
            link = CompiledLink(channel, lanes) if in_c else None
            rest_s = 0.0 if agent is None else QUARANTINE_S
            return Attachment(reply, lanes, cleanup.pop_all().close, rest_s=rest_s, link=link)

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
