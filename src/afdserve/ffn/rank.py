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
from afdserve.errors import AfdError, report
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.handshake import check_identity, greet
from afdserve.exchange.control.messages import (
    Caller,
    Identity,
    Refusal,
    Report,
    Welcome,
)
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.remote import Station
from afdserve.ffn.attachments import Attachments
from afdserve.ffn.executor import MAX_BATCH_TOKENS, Executor
from afdserve.ffn.listener import Listener
from afdserve.ffn.loop import Loop, WorkCounters
from afdserve.ffn.ordinals import Seats
from afdserve.ffn.scheduler import Scheduler, WaitCounters
from afdserve.ffn.session import Session
from afdserve.logs import log
from afdserve.placement import shard_of_rank

SILENT_FOR_TIMEOUTS = 6
"""An attention rank gets this many times `peer_timeout_s`: compiling can starve its heartbeat."""
SYNC_WAIT_MS = {"cpu": 20.0}
ACCELERATOR_SYNC_WAIT_MS = 2.0
WATCH_S = 1.0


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
        self._serving: tuple[Loop, Attachments] | None = None
        self._device_type = self._device_id = ""
        self._sessions: set[Session] = set()
        self._seats = Seats()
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
        self._serving = loop, Attachments(station, loop)
        log.info(
            "FFN rank %d is ready at %s in %s mode", self.rank, self.listener.endpoint, self.mode
        )
        threading.Thread(target=self._watch, args=(loop,), name="afd-watch", daemon=True).start()
        try:
            if not self._stopped.is_set():
                with torch.inference_mode():
                    loop.run()
        finally:
            self._stopped.set()
            self.listener.close()

    def _watch(self, loop: Loop) -> None:
        """End the process if the executor hangs, which the heartbeats would never show."""
        while not self._stopped.wait(WATCH_S):
            if (error := loop.hung_after(WATCH_S)) is not None:
                os._exit(report(error))

    def stop(self) -> None:
        self._stopped.set()
        if self._serving is not None:
            self._serving[0].stop()

    def report(self) -> list[dict[str, Any]]:
        """Status entries: this rank's, then those of the attention ranks connected to it."""
        loop, attachments = self._serving or (None, None)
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
            "lanes": attachments.lanes if attachments else 0,
            "lane_bytes": attachments.bytes if attachments else 0,
            "expert_load": loop.executor.expert_load() if loop else {},
            **dataclasses.asdict(loop.counters if loop else WorkCounters()),
            **dataclasses.asdict(loop.scheduler.counters if loop else WaitCounters()),
        }
        return [own, *(session.entry() for session in list(self._sessions))]

    def _converse(self, channel: Channel) -> None:
        try:
            hello, proof = greet(channel)
            self.listener.trust(channel)
            if hello.identity is not None and self.identity is not None:
                check_identity(hello.identity, self.identity)
            welcome = Welcome(
                proof, self.ready, self.shard, self.shards, self.mode,
                self._device_type, self._device_id, self.listener.local_address,
            )  # fmt: skip
            if hello.caller is None or hello.identity is None:
                channel.send(welcome)
                channel.send(Report(self.report()))
            elif welcome.ready:
                assert self.identity is not None
                check_identity(hello.identity, self.identity)
                with self._seats.seat(hello.caller) as seat:
                    channel.send(msgspec.structs.replace(welcome, seat=seat))
                    self._attend(channel, hello.caller)
            else:
                channel.send(welcome)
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
        assert self._serving is not None
        refuse = functools.partial(self._refuse, channel)
        session = Session(caller, channel, *self._serving, self._stopped, refuse)
        self._sessions.add(session)
        try:
            session.run(SILENT_FOR_TIMEOUTS * self.config.connector_extra_config.peer_timeout_s)
        finally:
            self._sessions.remove(session)
