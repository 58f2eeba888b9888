"""The relay's process: it joins each link of its attention rank to that link's FFN rank."""

import contextlib
import faulthandler
import os
import select
import signal
import socket
import time

import msgspec
import torch

from afdserve.backends import backend_of
from afdserve.errors import ProtocolError, Refused
from afdserve.exchange.control.channel import MAX_MESSAGE_BYTES, Channel
from afdserve.exchange.control.fields import Message
from afdserve.exchange.control.lane_messages import (
    Answered,
    Attached,
    AttachLocal,
    AttachNetwork,
    Declined,
    Full,
)
from afdserve.exchange.control.messages import Heartbeat, Refusal
from afdserve.exchange.lane.doorbell import Doorbell, PollPolicy
from afdserve.exchange.transports.local.descriptors import open_lanes
from afdserve.exchange.transports.network.nixl_agent import Agent, Place
from afdserve.exchange.transports.network.relay import FINISH_S, Job
from afdserve.exchange.transports.network.relayed_lane import LaneCopy, RelayedLane
from afdserve.logs import log

LOST_TRANSFER_S = 5.0
"""How long a slot's new connection waits for a transfer of its old one to end."""
MAX_REJOINS = 32
"""Over TCP, each return to the same FFN process leaves a socket on both sides until we exit."""


class Peer:
    """One FFN rank. Any exception from `advance` means that the connection is over."""

    def __init__(self, job: Job, near: Channel, far: Channel, process: "RelayProcess") -> None:
        self.job, self.near, self.far, self._process = job, near, far, process
        self.slot: int | None = None
        self.polled = False
        self._lanes: list[RelayedLane] = []
        self._offer: tuple[AttachLocal, float] | None = None
        self._cleanup = contextlib.ExitStack()

    @property
    def _agent(self) -> Agent:
        return self._process.agent(self)

    @property
    def transferring(self) -> bool:
        return any(lane.transfer for lane in self._lanes)

    def still_moving(self) -> bool:
        """Push the transfers on and start no other. Returns whether one has yet to end."""
        return any(lane.transfer and lane.transfer.moving() for lane in self._lanes)

    def advance(self, readable: set[int]) -> bool:
        """Returns whether a request moved on."""
        if self.far.socket.fileno() in readable:
            while (message := self.far.receive(0)) is not None:
                self._from_ffn(message)
        if self.near.socket.fileno() in readable:
            while (message := self.near.receive(0)) is not None:
                if isinstance(message, AttachLocal):
                    self._offer = message, time.monotonic()
                else:
                    self.far.send(message)
        if self._offer and self._process.slot_is_free(self._offer[0].slot, self._offer[1]):
            self._attach(self._offer[0])
        moved = False
        for lane in self._lanes:
            while lane.advance():
                moved = True
        return moved

    def _attach(self, message: AttachLocal) -> None:
        job = self.job
        self._offer, self.slot, self.polled = None, message.slot, not message.rings
        backend = backend_of(torch.device(job.device))
        opened = open_lanes(message, self.near, job.identity, backend, self._cleanup)
        for number, (memory, doorbell) in enumerate(opened):
            lane = RelayedLane(number, memory, doorbell, message.slot, job)
            self._cleanup.callback(self._agent.register(lane.payload.memory))
            self._lanes.append(lane)
        self.far.send(AttachNetwork(message.lanes, message.tokens, job.fp8))

    def _from_ffn(self, message: Message) -> None:
        if isinstance(message, Answered) and message.lane < len(self._lanes):
            self._lanes[message.lane].answered()
        elif isinstance(message, Attached):
            self._meet(message)
        elif isinstance(message, Heartbeat | Declined | Full):
            self.near.send(message)
        else:
            raise ProtocolError(f"unexpected {type(message).__name__}")

    def _meet(self, message: Attached) -> None:
        if message.fp8 != self.job.fp8:
            raise Refused(
                "it did not agree to network_fp8 as set here. Install the same afdserve release "
                "on both sides"
            )
        name = self._agent.meet(message.agent)
        self._cleanup.callback(self._agent.forget, name)
        self._process.met(name)
        for lane, addresses in zip(self._lanes, message.buffers, strict=True):
            rows, answer = (Place(address, message.device_index) for address in addresses)
            lane.copy = LaneCopy(self._agent, name, rows, answer, self.far.send)
        self.near.send(Attached(message.backend), [self._process.doorbell.fd])

    def hang_up(self, error: Exception) -> None:
        if not isinstance(error, ConnectionError):
            reason = (
                f"{type(error).__name__}: {error}. Check network_interface, and that no firewall "
                "blocks NIXL's ports"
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
        for lane in self._lanes:
            self._cleanup.callback(lane.release)
        try:
            self._cleanup.close()
        except Exception as error:  # NIXL has usually forgotten a dead peer by itself.
            log.debug("While closing a relayed connection: %r", error)
        self._lanes.clear()
        return True


class RelayProcess:
    def __init__(self, jobs: socket.socket) -> None:
        self.doorbell = Doorbell()
        self._jobs = jobs
        self._agent: Agent | None = None
        self._peers: list[Peer] = []
        self._lost: list[Peer] = []
        self._known: set[str] = set()
        self._rejoins = 0
        self._poller = select.poll()
        self._poller.register(jobs, select.POLLIN)
        self._poller.register(self.doorbell.fd, select.POLLIN)

    def agent(self, peer: Peer) -> Agent:
        if self._agent is None:
            address = peer.far.socket.getsockname()[0]
            self._agent = Agent(peer.job.interface, address, passive=False)
        return self._agent

    def met(self, name: str) -> None:
        self._rejoins += name in self._known
        self._known.add(name)

    def slot_is_free(self, slot: int, wanted_at: float) -> bool:
        """A lost connection's read could overwrite a newer answer, so a slot waits for its end."""
        if all(peer.slot != slot for peer in self._lost):
            return True
        if time.monotonic() - wanted_at > LOST_TRANSFER_S:
            log.warning("The network relay restarts, to end a lost transfer of FFN rank %d.", slot)
            self.finish()
            os._exit(1)
        return False

    def _take_job(self) -> bool:
        data, descriptors, _, _ = socket.recv_fds(self._jobs, 1 << 18, 2)
        if not data:
            return False
        near, far = (Channel(socket.socket(fileno=fd)) for fd in descriptors)
        far.limit = MAX_MESSAGE_BYTES
        self._peers.append(Peer(msgspec.msgpack.decode(data, type=Job), near, far, self))
        for channel in (near, far):
            self._poller.register(channel.socket, select.POLLIN)
        return True

    def _lose(self, peer: Peer, error: Exception) -> None:
        self._peers.remove(peer)
        self._poller.unregister(peer.near.socket)
        self._poller.unregister(peer.far.socket)
        peer.hang_up(error)
        self._lost.append(peer)

    def run(self) -> None:
        policy, timeout = PollPolicy(), 0.0
        while self._rejoins <= MAX_REJOINS:
            readable = {fd for fd, _ in self._poller.poll(timeout * 1000)}
            if self.doorbell.fd in readable:
                self.doorbell.wait(0)
                policy.saw_activity()
            for peer in list(self._peers):
                try:
                    if peer.advance(readable):
                        policy.saw_activity()
                except Exception as error:  # NIXL's exceptions share no base class.
                    self._lose(peer, error)
            self._lost = [peer for peer in self._lost if not peer.release()]
            if self._jobs.fileno() in readable and not self._take_job():
                return
            if any(peer.transferring for peer in self._peers):
                timeout = 0.0
                os.sched_yield()
            else:
                timeout = policy.timeout(polled=any(peer.polled for peer in self._peers))
        log.warning("The network relay restarts, to free the sockets of its lost links.")

    def finish(self) -> None:
        deadline, peers = time.monotonic() + FINISH_S, self._peers + self._lost
        while any(peer.still_moving() for peer in peers) and time.monotonic() < deadline:
            os.sched_yield()


def main() -> None:
    faulthandler.enable()
    # The attention rank may still be finishing requests; the relay goes when it does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    torch.set_num_threads(1)
    process = RelayProcess(socket.socket(fileno=0))
    process.run()
    process.finish()
    os._exit(0)


if __name__ == "__main__":
    main()
