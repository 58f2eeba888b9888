"""One link as the relay sees it: the attention rank at one end, and an FFN rank at the other."""

import contextlib
import time
from typing import Protocol

import torch

from afdserve.backends import backend_of
from afdserve.errors import ProtocolError, Refused
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.fields import Message
from afdserve.exchange.control.lane_messages import Answered, Attached, AttachLocal, Declined, Full
from afdserve.exchange.control.messages import Heartbeat, Refusal
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.transports.local.descriptors import open_lanes
from afdserve.exchange.transports.network.carried_lane import (
    CarriedLane,
    Carrier,
    Destination,
    LaneCopy,
    NixlLane,
    SocketLane,
)
from afdserve.exchange.transports.network.claims import Claims
from afdserve.exchange.transports.network.nixl_agent import Agent, Place, Transfer
from afdserve.exchange.transports.network.payload import payload_of
from afdserve.exchange.transports.network.relay import Job
from afdserve.logs import log


class Process(Protocol):
    """The relay, as its links know it."""

    doorbell: Doorbell
    claims: list[Claims]

    def agent(self, link: "RelayedLink") -> Agent: ...

    def met(self, name: str) -> None: ...

    def slot_is_free(self, slot: int, wanted_at: float) -> bool: ...


class RelayedLink:
    """Any exception from `advance` means that the connection is over."""

    def __init__(self, job: Job, near: Channel, far: Channel, process: Process) -> None:
        self.job, self.near, self.far, self._process = job, near, far, process
        self.slot: int | None = None
        self.polled = False
        self._backend = backend_of(torch.device(job.device))
        self._offer: tuple[AttachLocal, float] | None = None
        self._opened: list[tuple[LaneMemory, Doorbell]] = []
        self._carrier = Carrier(far, [])
        self._by_nixl = False
        self._cleanup = contextlib.ExitStack()

    @property
    def transfers(self) -> list[Transfer]:
        return [lane.transfer for lane in self._carrier.lanes if lane.transfer]

    def still_moving(self) -> bool:
        """Push the transfers on and start no other. Returns whether one has yet to end."""
        return any(transfer.moving() for transfer in self.transfers)

    def advance(self, readable: set[int]) -> bool:
        """Returns whether a request moved on."""
        moved = False
        if self.far.socket.fileno() in readable:
            while (message := self.far.receive(0)) is not None:
                self._from_ffn(message)
                moved |= isinstance(message, Answered)
        if self.near.socket.fileno() in readable:
            while (message := self.near.receive(0)) is not None:
                if isinstance(message, AttachLocal):
                    self._offer = message, time.monotonic()
                else:
                    self.far.send(message)
        if self._offer and self._process.slot_is_free(self._offer[0].slot, self._offer[1]):
            self._attach(self._offer[0])
        return self._carrier.advance() or moved

    def _attach(self, message: AttachLocal) -> None:
        job = self.job
        self._offer, self.slot, self.polled = None, message.slot, not message.rings
        self._opened = open_lanes(message, self.near, job.identity, self._backend, self._cleanup)
        self.near.close_descriptors()
        self.far.send(job.offer)

    def _from_ffn(self, message: Message) -> None:
        if isinstance(message, Answered):
            self._carrier.answered(message)
        elif isinstance(message, Attached) and self._opened:
            self._carrier = Carrier(self.far, self._lanes(message))
            self.near.send(Attached(message.backend), [self._process.doorbell.fd])
        elif isinstance(message, Heartbeat | Declined | Full):
            self.near.send(message)
        else:
            raise ProtocolError(f"unexpected {type(message).__name__}")

    def _lanes(self, reply: Attached) -> list[CarriedLane]:
        assert self.slot is not None
        job, cleanup, lanes = self.job, self._cleanup, list[CarriedLane]()
        to = Destination(self.far, self.slot, job.shard, job.follows_skips, self._process.claims)
        opened, self._opened, self._by_nixl = self._opened, [], bool(reply.agent)
        if reply.agent:
            agent = self._process.agent(self)
            name = agent.meet(reply.agent)
            cleanup.callback(agent.forget, name)
            self._process.met(name)
        for number, (memory, doorbell) in enumerate(opened):
            payload = payload_of(memory, to.slot, self._backend, rdma=reply.rdma, fp8=job.offer.fp8)
            cleanup.callback(payload.close)
            if not reply.agent:
                lanes.append(SocketLane(number, memory, doorbell, to, payload))
                continue
            cleanup.callback(agent.register(payload.memory))
            lane = NixlLane(number, memory, doorbell, to, payload)
            cleanup.callback(lane.release)
            rows, answer = (Place(at, reply.device_index) for at in reply.buffers[number])
            lane.copy = LaneCopy(agent, name, rows, answer)
            lanes.append(lane)
        return lanes

    def hang_up(self, error: Exception) -> None:
        if not isinstance(error, ConnectionError):
            reason = f"{type(error).__name__}: {error}"
            if self._by_nixl:
                reason += (
                    ". NIXL needs a direct route to its own ports. Check network_interface and "
                    'the firewall, or set network_backend to "tcp"'
                )
            with contextlib.suppress(OSError):
                self.near.send(
                    Refusal(str(error)) if isinstance(error, Refused) else Declined(reason)
                )
        self.near.close()
        self.far.close()

    def release(self) -> bool:
        """After `hang_up`, let go of the lanes unless a transfer may still touch them.

        NIXL cannot cancel one: it goes on when a cut link heals or a frozen rank thaws.
        """
        if self.still_moving():
            return False
        try:
            self._cleanup.close()
        except Exception as error:  # NIXL has usually forgotten a dead peer by itself.
            log.debug("While closing a relayed connection: %r", error)
        return True
