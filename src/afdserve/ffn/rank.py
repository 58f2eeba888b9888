"""An FFN rank: answers the handshake from the moment it starts, and requests once it serves."""

import contextlib
import dataclasses
import functools
import os
import socket
import threading
from typing import Any

import msgspec
import torch

from afdserve.config import AfdConfig
from afdserve.errors import AfdError, ProtocolError, Refused
from afdserve.exchange import collective, local
from afdserve.exchange.channel import Channel
from afdserve.exchange.doorbell import Doorbell
from afdserve.exchange.handshake import check_identity, greet
from afdserve.exchange.inbox import Attachment, Station
from afdserve.exchange.messages import (
    Attach,
    AttachCollective,
    AttachLocal,
    AttachNetwork,
    Caller,
    Declined,
    Heartbeat,
    Identity,
    Join,
    Post,
    Refusal,
    Report,
    StepCounters,
    Welcome,
)
from afdserve.exchange.network import Mirrors
from afdserve.ffn.executor import MAX_BATCH_TOKENS, Executor
from afdserve.ffn.listener import Listener
from afdserve.ffn.loop import Loop, WorkCounters
from afdserve.ffn.scheduler import Scheduler, WaitCounters
from afdserve.logs import log
from afdserve.placement import shard_of_rank

MAX_LANES = 256
SILENT_FOR_TIMEOUTS = 6
"""An attention rank gets this many times `peer_timeout_s`: compiling can starve its heartbeat."""
SYNC_WAIT_MS = {"cpu": 20.0}
ACCELERATOR_SYNC_WAIT_MS = 2.0


def device_id(device: torch.device) -> str:
    """See `Welcome.device_id`."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


class FfnRank:
    """Listens once constructed. Call `identify` as early as possible, then `serve`."""

    def __init__(self, config: AfdConfig, rank: int) -> None:
        self.config, self.rank = config, rank
        self.shards = config.num_ffn_ranks or 1
        self.shard = shard_of_rank(rank, self.shards)
        self.mode = "async" if config.async_mode else "sync"
        self.identity: Identity | None = None
        self._serving: tuple[Loop, Station, Mirrors] | None = None
        self._device_type = self._device_id = ""
        self._callers: dict[Channel, tuple[Caller, Heartbeat]] = {}
        self._lanes = 0
        self._last_complaint = ""
        self._stopped = threading.Event()
        self.listener = Listener(config.endpoint(rank), self._converse)
        self.listener.start()

    @property
    def ready(self) -> bool:
        return self._serving is not None and not self._stopped.is_set()

    def identify(self, identity: Identity) -> None:
        self.identity = identity

    def serve(self, executor: Executor, device: torch.device) -> None:
        """Work on the calling thread until `stop`."""
        assert self.identity is not None
        settings = self.config.connector_extra_config
        wait_ms = settings.sync_wait_ms
        if wait_ms is None:
            wait_ms = SYNC_WAIT_MS.get(device.type, ACCELERATOR_SYNC_WAIT_MS)
        wait_s = 0.0 if self.config.async_mode else wait_ms / 1000
        station = Station(self.identity, device, self.shard, Doorbell(), settings)
        scheduler = Scheduler(len(self.identity.layers), MAX_BATCH_TOKENS, wait_s)
        loop = Loop(executor, scheduler, station.doorbell)
        self._device_type, self._device_id = device.type, device_id(device)
        self._serving = loop, station, Mirrors(station)
        log.info(
            "FFN rank %d is ready at %s in %s mode", self.rank, self.listener.endpoint, self.mode
        )
        try:
            if not self._stopped.is_set():
                with torch.inference_mode():
                    loop.run()
        finally:
            self._stopped.set()
            self.listener.close()

    def stop(self) -> None:
        self._stopped.set()
        if self._serving is not None:
            self._serving[0].stop()

    def report(self) -> list[dict[str, Any]]:
        """Status entries: this rank's, then those of the attention ranks connected to it."""
        loop = self._serving[0] if self._serving else None
        own = {
            "role": "ffn",
            "rank": self.rank,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "state": "ready" if self.ready else "starting",
            "shard": self.shard,
            "shards": self.shards,
            "ffn_ranks": len(self.config.endpoints()),
            "mode": self.mode,
            **dataclasses.asdict(loop.counters if loop else WorkCounters()),
            **dataclasses.asdict(loop.scheduler.counters if loop else WaitCounters()),
        }
        callers = [
            {
                "role": "attention",
                **msgspec.structs.asdict(caller),
                "state": "ready" if beat.ready else "starting",
                "transports": beat.transports,
                **msgspec.structs.asdict(beat.counters),
            }
            for caller, beat in list(self._callers.values())
        ]
        return [own, *callers]

    def _converse(self, channel: Channel) -> None:
        try:
            hello, proof = greet(channel)
            self.listener.trust(channel)
            if hello.identity is not None and self.identity is not None:
                check_identity(hello.identity, self.identity)
            ready = self.ready
            channel.send(
                Welcome(
                    proof, ready, self.rank, self.shard, self.shards, self.mode,
                    self._device_type, self._device_id, self.listener.local_address,
                )
            )  # fmt: skip
            if hello.caller is None or hello.identity is None:
                channel.send(Report(self.report()))
            elif ready:
                assert self.identity is not None
                check_identity(hello.identity, self.identity)
                self._attend(channel, hello.caller)
        except AfdError as error:
            self._refuse(channel, error)
        except OSError as error:
            log.debug("A connection ended: %r", error)

    def _refuse(self, channel: Channel, error: Exception) -> None:
        if str(error) != self._last_complaint:
            self._last_complaint = str(error)
            log.warning("Refused a peer: %s", error)
        if isinstance(error, AfdError):
            with contextlib.suppress(OSError):
                channel.send(Refusal(str(error)))
        channel.shutdown()

    def _attend(self, channel: Channel, caller: Caller) -> None:
        """Echo an attention rank's heartbeats. They never wait for the loop, however busy it is."""
        assert self._serving is not None
        loop = self._serving[0]
        patience = SILENT_FOR_TIMEOUTS * self.config.connector_extra_config.peer_timeout_s
        self._callers[channel] = caller, Heartbeat(False, [], StepCounters())
        attachment: Attachment | None = None
        try:
            while (message := channel.receive(patience)) is not None:
                if (
                    isinstance(message, Post)
                    and attachment
                    and message.lane < len(attachment.inboxes)
                ):
                    attachment.inboxes[message.lane].posted(message)
                elif isinstance(message, Heartbeat):
                    self._callers[channel] = caller, message
                    channel.send(message)
                elif isinstance(message, Join) and attachment:
                    loop.call(functools.partial(self._join, channel, attachment))
                elif isinstance(message, Attach) and attachment is None:
                    attachment = self._attach(channel, message)
                    if attachment is not None:
                        log.info("Attention rank %d on %s attached", caller.rank, caller.host)
                else:
                    raise ProtocolError(f"unexpected {type(message).__name__}")
        finally:
            del self._callers[channel]
            if attachment is not None and self.ready:
                log.info("Attention rank %d on %s left", caller.rank, caller.host)
                loop.call(lambda: self._close(attachment))

    def _attach(self, channel: Channel, message: Attach) -> Attachment | None:
        assert self._serving is not None
        loop = self._serving[0]
        opening = loop.call(lambda: self._open(channel, message))
        while not opening.done():
            if self._stopped.wait(0.005):
                return None
        try:
            attachment = opening.result()
        except Refused:
            raise
        except Exception as error:  # The drivers' and NIXL's exceptions share no base class.
            channel.send(Declined(str(error) or type(error).__name__))
            return None
        with contextlib.suppress(OSError):  # The next receive ends the connection, and cleans up.
            channel.send(attachment.reply, attachment.descriptors)
        return attachment

    def _join(self, channel: Channel, attachment: Attachment) -> None:
        try:
            attachment.connect()
        except RuntimeError as error:
            self._refuse(channel, error)

    def _open(self, channel: Channel, message: Attach) -> Attachment:
        assert self._serving is not None
        loop, station, mirrors = self._serving
        if self._lanes + message.lanes > MAX_LANES:
            raise Refused(f"it serves its limit of {MAX_LANES} lanes. Add FFN replicas")
        if isinstance(message, AttachLocal):
            descriptors = channel.descriptors(local.DESCRIPTORS_PER_LANE * message.lanes)
            attachment = local.accept(station, message, descriptors)
        elif isinstance(message, AttachNetwork):
            attachment = mirrors.accept(message, channel)
        else:
            assert isinstance(message, AttachCollective)
            attachment = collective.accept(station, message, channel)
        self._lanes += message.lanes
        for inbox in attachment.inboxes:
            loop.add(inbox, lambda error: self._refuse(channel, error))
        return attachment

    def _close(self, attachment: Attachment) -> None:
        assert self._serving is not None
        for inbox in attachment.inboxes:
            self._serving[0].remove(inbox)
        self._lanes -= len(attachment.inboxes)
        attachment.close()
