"""An FFN rank's host copy of the experts: lent to attention ranks, or taken over from one."""

import functools
import socket
import threading
import time

from afdserve.errors import Refused
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.handshake import HANDSHAKE_TIMEOUT_S
from afdserve.exchange.control.messages import Identity, SharedExperts
from afdserve.exchange.lane.layout import dtype_of
from afdserve.experts.host_copy import HostCopy
from afdserve.experts.timing import ROUNDS, ExpertTimer
from afdserve.ffn.loop import DEVICE_TIMEOUT_S, Loop

OFFER_WAIT_S = 1.0
"""Attention ranks dial a lost FFN rank several times in this long."""


class Sharing:
    """Connections' threads call `lend` and `receive`; the rank's own thread the rest."""

    def __init__(self) -> None:
        self.copy: HostCopy | None = None
        """What the rank computes from. Set it before serving."""
        self._offers: dict[Identity, HostCopy] | None = {}
        self._timer: ExpertTimer | None = None
        self._lock, self._offered = threading.Lock(), threading.Event()
        self._offers_due = time.monotonic() + OFFER_WAIT_S

    def receive(self, channel: Channel, identity: Identity) -> None:
        """While the rank starts, an attention rank may offer the copy that its predecessor made."""
        if channel.socket.family != socket.AF_UNIX:
            return
        offer = channel.expect(SharedExperts, HANDSHAKE_TIMEOUT_S)
        with self._lock:
            if self._offers is not None and identity not in self._offers:
                self._offers[identity] = HostCopy(offer.manifest, channel.descriptors(1)[0])
        self._offered.set()

    def await_offer(self) -> None:
        """For a rank that got to loading before any attention rank can have dialled it."""
        self._offered.wait(self._offers_due - time.monotonic())

    def take_over(self, identity: Identity | None) -> HostCopy | None:
        """The offered copy of these experts. Any other is let go, and no more are taken."""
        with self._lock:
            offers, self._offers = self._offers or {}, None
        for offered, copy in offers.items():
            if offered == identity:
                self.copy = copy
            else:
                copy.region.close()
        return self.copy

    def lend(self, channel: Channel, identity: Identity, loop: Loop) -> None:
        """The caller waits while the loop times the experts, in short calls between its batches."""
        if self.copy is None or channel.socket.family != socket.AF_UNIX:
            raise Refused("it was not started with the same resident_experts")
        executor = loop.executor
        sizes = len(executor.experts), identity.hidden_size, identity.top_k, dtype_of(identity)
        with self._lock:
            timer = self._timer = self._timer or ExpertTimer(executor.banks, *sizes)
        for tokens in ROUNDS:
            loop.call(functools.partial(timer.time, tokens)).result(DEVICE_TIMEOUT_S)
        channel.send(SharedExperts(self.copy.manifest, *timer.seconds()), [self.copy.region.fd])
