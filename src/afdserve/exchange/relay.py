"""The attention rank's half of the `network` transport: a process that carries lanes over NIXL.

To the attention rank the relay looks like a `local` FFN rank, so the forward pass is the same on
both transports. It is a process and not a thread because loading a CUDA module can block every
thread of a process until its streams drain, and a stream that waits for the relay never would.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from afdserve.errors import ProtocolError, Refused
from afdserve.exchange import local, mailbox
from afdserve.exchange.channel import MAX_MESSAGE_BYTES, Channel
from afdserve.exchange.doorbell import Doorbell, Pacer
from afdserve.exchange.mailbox import Mailbox
from afdserve.exchange.messages import (
    Answered,
    Attached,
    AttachLocal,
    AttachNetwork,
    Declined,
    Heartbeat,
    Identity,
    Message,
    Post,
    Refusal,
)
from afdserve.exchange.nixl_agent import Agent, Transfer
from afdserve.logs import log
from afdserve.placement import shard_experts

CPU = torch.device("cpu")


class Job(msgspec.Struct):
    """Comes with two sockets: one to the attention rank, and its open connection to a peer."""

    identity: Identity
    shard: int
    shards: int
    device: str
    interface: str | None


class Relay:
    """The attention rank's handle on its relay process, which exits when this is closed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def adopt(self, far: Channel, job: Job) -> Channel:
        """Hand over the connection `far`. The channel returned stands in for it."""
        near, relays_end = socket.socketpair()
        with self._lock, relays_end:
            if self._running is not None and (status := self._running[0].poll()) is not None:
                log.warning("The network relay ended with status %d. Starting another.", status)
                self._running[1].close()
                self._running = None
            if self._running is None:
                jobs, inherited = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with inherited:
                    command = [sys.executable, "-m", __name__]
                    self._running = subprocess.Popen(command, stdin=inherited.fileno()), jobs
            descriptors = [relays_end.fileno(), far.socket.fileno()]
            socket.send_fds(self._running[1], [msgspec.msgpack.encode(job)], descriptors)
        far.close()
        return Channel(near)

    def close(self) -> None:
        with self._lock:
            running, self._running = self._running, None
        if running is not None:
            process, jobs = running
            jobs.close()
            process.kill()
            process.wait()


def row_runs(needed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and length of each run of True."""
    edges = np.flatnonzero(np.diff(needed, prepend=False, append=False))
    return edges[::2], edges[1::2] - edges[::2]


class Flight(NamedTuple):
    """A request on its way. Offsets and sizes are in bytes, one for each run of rows."""

    request: int
    post: Post
    in_lane: np.ndarray
    in_mirror: np.ndarray
    sizes: np.ndarray


class Route:
    """One lane's traffic to one FFN rank: write the rows, post, and read the answer."""

    def __init__(self, peer: "Peer", lane: int, box: Mailbox, doorbell: Doorbell, slot: int):
        self._peer, self._lane, self._box = peer, lane, box
        self._doorbell, self._slot = doorbell, slot
        rows = box.rows(slot, CPU)
        self._ids, self._weights = rows.ids.numpy(), rows.weights.numpy()
        self._here = (rows.hidden.data_ptr(), rows.answer.data_ptr())
        self._device_index = rows.hidden.device.index
        self._flight: Flight | None = None
        self._reading = False
        self.transfer: Transfer | None = None

    def advance(self) -> bool:
        """Do what can be done without waiting. Returns whether there was anything."""
        if self._flight is None:
            request = self._box.unanswered(self._peer.job.shard, self._slot)
            if request is None:
                return False
            self._send(request)
        elif self.transfer is None or not self.transfer.done():
            return False
        else:
            self.transfer.release()
            self.transfer = None
            if self._reading:
                self._finish(self._flight.request)
            else:
                self._peer.far.send(self._flight.post)
        return True

    def _send(self, request: int) -> None:
        tokens, experts = mailbox.tokens_of(request), self._peer.experts
        ids, weights = self._ids[:tokens], self._weights[:tokens]
        needed = mailbox.rows_needing(experts, ids)
        starts, lengths = row_runs(needed)
        if not len(starts):
            self._finish(request)
            return
        routing = ids[needed].tobytes() + weights[needed].tobytes()
        post = Post(self._lane, mailbox.layer_of(request), int(lengths.sum()), routing)
        row = mailbox.row_bytes(self._box.identity)
        packed = np.cumsum(lengths) - lengths
        self._flight = Flight(request, post, starts * row, packed * row, lengths * row)
        self._start(reading=False)

    def answered(self) -> None:
        if self._flight is None or self.transfer is not None:
            raise ProtocolError("an answer to no request")
        self._start(reading=True)

    def _start(self, *, reading: bool) -> None:
        peer, flight = self._peer, self._flight
        assert flight is not None and peer.remote is not None
        self._reading = reading
        there = peer.remote.buffers[self._lane][reading]
        self.transfer = peer.agent.start(
            "READ" if reading else "WRITE",
            peer.remote_name,
            flight.sizes,
            (self._here[reading] + flight.in_lane, self._device_index),
            (there + flight.in_mirror, peer.remote.device_index),
        )

    def _finish(self, request: int) -> None:
        self._flight = None
        self._box.mark_answered(self._peer.job.shard, self._slot, request)
        self._doorbell.ring()


class Peer:
    """One FFN rank. Any exception from `advance` means that the connection is over."""

    def __init__(self, job: Job, near: Channel, far: Channel, process: "RelayProcess") -> None:
        self.job, self.near, self.far, self._process = job, near, far, process
        self.experts = shard_experts(job.shard, job.shards, job.identity.experts)
        self.remote: Attached | None = None
        self.remote_name = ""
        self.routes: list[Route] = []
        self.polled = False
        self._cleanup = contextlib.ExitStack()

    @property
    def agent(self) -> Agent:
        return self._process.agent(self)

    def read_messages(self) -> None:
        while (message := self.near.receive(0)) is not None:
            if isinstance(message, AttachLocal):
                self._attach(message)
            else:
                self.far.send(message)
        while (message := self.far.receive(0)) is not None:
            self._from_ffn(message)

    def _attach(self, message: AttachLocal) -> None:
        device = torch.device(self.job.device) if message.payload_on_device else CPU
        descriptors = self.near.descriptors(local.DESCRIPTORS_PER_LANE * message.lanes)
        lanes = local.open_lanes(message, descriptors, self.job.identity, device, self._cleanup)
        for lane, (box, doorbell) in enumerate(lanes):
            self._cleanup.callback(self.agent.register(box.payload.data))
            self.routes.append(Route(self, lane, box, doorbell, message.slot))
        self.polled = not message.rings
        self.far.send(AttachNetwork(message.lanes, message.tokens))

    def _from_ffn(self, message: Message) -> None:
        if isinstance(message, Answered):
            self.routes[message.lane].answered()
        elif isinstance(message, Attached):
            self.remote, self.remote_name = message, self.agent.meet(message.agent)
            self._cleanup.callback(self.agent.forget, self.remote_name)
            self.near.send(Attached(message.backend), [self._process.doorbell.fd])
        elif isinstance(message, Heartbeat | Declined):
            self.near.send(message)
        else:
            raise ProtocolError(f"unexpected {type(message).__name__}")

    def close(self, error: Exception) -> None:
        if not isinstance(error, ConnectionError):
            reason = (
                f"{type(error).__name__}: {error}. Check network_interface, and that no firewall "
                "blocks NIXL's ports"
            )
            with contextlib.suppress(OSError):
                self.near.send(
                    Refusal(str(error)) if isinstance(error, Refused) else Declined(reason)
                )
        for route in self.routes:
            if route.transfer is not None:
                self._cleanup.callback(route.transfer.release)
        self.routes.clear()
        try:
            self._cleanup.close()
        except Exception as also:  # NIXL has usually forgotten a dead peer by itself.
            log.debug("While closing a relayed connection: %r", also)
        self.near.close()
        self.far.close()


class RelayProcess:
    def __init__(self, jobs: socket.socket) -> None:
        self.doorbell = Doorbell()
        self._jobs = jobs
        self._agent: Agent | None = None
        self._peers: list[Peer] = []
        self._poller = select.poll()
        self._poller.register(jobs, select.POLLIN)
        self._poller.register(self.doorbell.fd, select.POLLIN)

    def agent(self, peer: Peer) -> Agent:
        if self._agent is None:
            self._agent = Agent(peer.job.interface, peer.far.socket.getsockname()[0])
        return self._agent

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

    def run(self) -> None:
        pacer, timeout = Pacer(), 0.0
        while True:
            readable = {fd for fd, _ in self._poller.poll(timeout * 1000)}
            if self.doorbell.fd in readable:
                self.doorbell.wait(0)
                pacer.saw_activity()
            for peer in list(self._peers):
                try:
                    if {peer.near.socket.fileno(), peer.far.socket.fileno()} & readable:
                        peer.read_messages()
                    for route in peer.routes if peer.remote else ():
                        while route.advance():
                            pacer.saw_activity()
                except Exception as error:  # NIXL's exceptions share no base class.
                    self._peers.remove(peer)
                    self._poller.unregister(peer.near.socket)
                    self._poller.unregister(peer.far.socket)
                    peer.close(error)
            if self._jobs.fileno() in readable and not self._take_job():
                return
            if any(route.transfer for peer in self._peers for route in peer.routes):
                timeout = 0.0
                os.sched_yield()
            else:
                timeout = pacer.timeout(polled=any(peer.polled for peer in self._peers))


if __name__ == "__main__":
    # The attention rank may still be finishing requests; the relay goes when it does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    RelayProcess(socket.socket(fileno=0)).run()
    os._exit(0)
