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

from afdserve.exchange.control.channel import MAX_MESSAGE_BYTES, Channel
from afdserve.exchange.control.fields import MAX_LANES_PER_PEER
from afdserve.exchange.lane.doorbell import Doorbell, PollPolicy
from afdserve.exchange.transports.network.claims import Claims
from afdserve.exchange.transports.network.nixl_agent import Agent
from afdserve.exchange.transports.network.relay import ACKNOWLEDGED, Job
from afdserve.exchange.transports.network.relayed_link import RelayedLink
from afdserve.logs import log

LOST_TRANSFER_S = 5.0
"""How long others wait for a lost connection's NIXL transfer, whose memory they need, to end."""
FINISH_S, RESTART_S = 60.0, 1.0
"""How long NIXL transfers may hold the relay once its rank has left, and while that rank waits.
Over TCP, UCX aborts a process that cannot send the reply to a read, which would be the FFN rank."""
MAX_REJOINS = 32
"""With NIXL over TCP, each return to an FFN process leaves a socket on both sides until we exit."""


class RelayProcess:
    def __init__(self, jobs: socket.socket) -> None:
        self.doorbell = Doorbell()
        self.claims = [Claims() for _ in range(MAX_LANES_PER_PEER)]
        self._jobs = jobs
        self._agent: Agent | None = None
        self._links: list[RelayedLink] = []
        self._lost: dict[RelayedLink, float] = {}
        """Those with a transfer that is still moving, and when each was lost."""
        self._known: set[str] = set()
        self._rejoins = 0
        self._poller = select.poll()
        self._poller.register(jobs, select.POLLIN)
        self._poller.register(self.doorbell.fd, select.POLLIN)

    def agent(self, link: RelayedLink) -> Agent:
        if self._agent is None:
            address = link.far.socket.getsockname()[0]
            self._agent = Agent(link.job.interface, address, passive=False)
        return self._agent

    def met(self, name: str) -> None:
        self._rejoins += name in self._known
        self._known.add(name)

    def slot_is_free(self, slot: int, wanted_at: float) -> bool:
        """A lost connection's read could overwrite a newer answer, so a slot waits for its end."""
        if all(link.slot != slot for link in self._lost):
            return True
        self._restart_if_overdue(slot, wanted_at)
        return False

    def _restart_if_overdue(self, slot: int | None, since: float) -> None:
        if time.monotonic() - since > LOST_TRANSFER_S:
            log.warning("The network relay restarts, to end a lost transfer of FFN rank %d.", slot)
            self.finish(RESTART_S)
            os._exit(1)

    def _take_job(self) -> bool:
        data, descriptors, _, _ = socket.recv_fds(self._jobs, 1 << 18, 2)
        if not data:
            return False
        near, far = (Channel(socket.socket(fileno=fd)) for fd in descriptors)
        far.limit = MAX_MESSAGE_BYTES
        self._links.append(RelayedLink(msgspec.msgpack.decode(data, type=Job), near, far, self))
        for channel in (near, far):
            self._poller.register(channel.socket, select.POLLIN)
        self._jobs.send(ACKNOWLEDGED)
        return True

    def _lose(self, link: RelayedLink, error: Exception) -> None:
        self._links.remove(link)
        self._poller.unregister(link.near.socket)
        self._poller.unregister(link.far.socket)
        link.hang_up(error)
        self._lost[link] = time.monotonic()

    def run(self) -> None:
        policy, timeout = PollPolicy(), 0.0
        while self._rejoins <= MAX_REJOINS:
            readable = {fd for fd, _ in self._poller.poll(timeout * 1000)}
            if self.doorbell.fd in readable:
                self.doorbell.wait(0)
                policy.saw_activity()
            for link in list(self._links):
                try:
                    if link.advance(readable):
                        policy.saw_activity()
                except Exception as error:  # NIXL's exceptions share no base class.
                    self._lose(link, error)
            self._lost = {link: at for link, at in self._lost.items() if not link.release()}
            for link, lost_at in self._lost.items():
                if any(claims.contested for claims in self.claims):
                    self._restart_if_overdue(link.slot, lost_at)
            if self._jobs.fileno() in readable and not self._take_job():
                return self._outlive_rank()
            if any(link.transfers for link in self._links):
                timeout = 0.0
                os.sched_yield()
            else:
                timeout = policy.timeout(polled=any(link.polled for link in self._links))
        log.warning("The network relay restarts, to free the sockets of its lost links.")
        self.finish(RESTART_S)

    def _outlive_rank(self) -> None:
        if self._still_moving():
            with contextlib.suppress(OSError):
                self._jobs.send(ACKNOWLEDGED)
            self.finish(FINISH_S)

    def _still_moving(self) -> bool:
        return any(link.still_moving() for link in [*self._links, *self._lost])

    def finish(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._still_moving() and time.monotonic() < deadline:
            time.sleep(1e-3)


def main() -> None:
    faulthandler.enable()
    # The attention rank may still be finishing requests; the relay goes when it does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    torch.set_num_threads(1)
    with contextlib.suppress(ConnectionError):
        RelayProcess(socket.socket(fileno=0)).run()
    os._exit(0)


if __name__ == "__main__":
    main()
