"""An FFN rank: answers the handshake from the moment it starts, and requests once it serves."""

import contextlib
import functools
import os
import socket
import threading
from typing import Any

import msgspec
import torch

from afdserve.backends import backend_of
from afdserve.backends.base import Backend
from afdserve.config import AfdConfig
from afdserve.config.switches import is_on
from afdserve.errors import AfdError, report
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.fields import printable
from afdserve.exchange.control.handshake import HANDSHAKE_TIMEOUT_S, check_identity, greet
from afdserve.exchange.control.messages import Caller, Heartbeat, Identity, Refusal, Report, Welcome
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.remote import RankContext
from afdserve.ffn.attachments import Attachments
from afdserve.ffn.callers import Callers
from afdserve.ffn.choice import PLAIN, open_loop
from afdserve.ffn.counters import WaitCounters, WorkCounters
from afdserve.ffn.executor import MAX_BATCH_TOKENS, Executor
from afdserve.ffn.lifeline import Lifeline
from afdserve.ffn.listener import Listener
from afdserve.ffn.loop import Loop
from afdserve.ffn.ordinals import Ordinals
from afdserve.ffn.scheduler import Policy
from afdserve.ffn.session import Session
from afdserve.ffn.sharing import Sharing
from afdserve.logs import log
from afdserve.placement import shard_of_rank

SILENT_FOR_TIMEOUTS = 6
"""An attention rank gets this many times `peer_timeout_s`: compiling can starve its heartbeat."""
WATCH_S = 1.0


def default_piece(backend: Backend, experts: int, top_k: int) -> int:
    """As many tokens as take little longer to compute than the weights take to read."""
    return min(backend.piece_rows * experts // top_k, MAX_BATCH_TOKENS)


class FfnRank:
    """Listens once constructed. Call `identify` as early as possible, then `serve`."""

    def __init__(self, config: AfdConfig, rank: int) -> None:
        self.config, self.rank = config, rank
        self.shards = config.num_ffn_ranks or 1
        self.shard = shard_of_rank(rank, self.shards)
        self.mode = "async" if config.async_mode else "sync"
        self._plain = is_on(PLAIN)
        self.identity: Identity | None = None
        self._serving: tuple[Loop, Attachments] | None = None
        self._backend_name = self._device_id = ""
        self._experts: tuple[int, ...] = ()
        self._fp8_rows = False
        self._callers = Callers()
        self._ordinals = Ordinals()
        self.sharing = Sharing()
        self._last_refusal = ""
        self._stopped = threading.Event()
        self.listener = Listener(config.bind_endpoint(rank), self._handshake)
        self.listener.start()

    @property
    def ready(self) -> bool:
        return self._serving is not None and not self._stopped.is_set()

    def identify(self, identity: Identity) -> None:
        self.identity = identity

    def serve(self, executor: Executor, device: torch.device) -> None:
        """Work on the calling thread until `stop`."""
        assert self.identity is not None
        self.sharing.take_over(None)
        settings, backend = self.config.connector_extra_config, backend_of(device)
        wait_ms = settings.sync_wait_ms
        if wait_ms is None:
            wait_ms = backend.sync_wait_ms
        wait_s = 0.0 if self.config.async_mode else wait_ms / 1000
        self._fp8_rows = executor.takes_fp8_rows
        context = RankContext(
            self.identity, backend, self.shard, Doorbell(), settings, self._fp8_rows
        )
        experts, top_k = self.identity.experts, self.identity.top_k
        piece = settings.piece_tokens or default_piece(backend, experts, top_k)
        policy = Policy(len(self.identity.layers), MAX_BATCH_TOKENS, wait_s, piece)
        loop = open_loop(executor, policy, context, plain=self._plain)
        self._backend_name, self._device_id = backend.name, backend.uuid
        self._experts = executor.experts
        self._lifeline = Lifeline()
        self._serving = loop, Attachments(context, loop)
        log.info(
            "FFN rank %d is ready at %s in %s mode", self.rank, self.listener.endpoint, self.mode
        )
        threading.Thread(target=self._watch, args=(loop,), name="afd-watch", daemon=True).start()
        try:
            if not self._stopped.is_set():
                with torch.inference_mode():
                    loop.run()
                self._serving[1].flush()
        finally:
            self._stopped.set()
            self.listener.close()
            self._lifeline.close()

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
            "loop": loop.name if loop else None,
            "lanes": attachments.lanes if attachments else 0,
            "lane_bytes": attachments.bytes if attachments else 0,
            "resting_bytes": attachments.resting_bytes if attachments else 0,
            "tenants": loop.tenants.report() if loop else {},
            "expert_load": loop.executor.expert_load() if loop else {},
            **(loop.counters if loop else WorkCounters()).report(),
            **(loop.wait_counters if loop else WaitCounters()).report(),
        }
        return [own, *self._callers.entries()]

    def _handshake(self, channel: Channel) -> None:
        caller = None
        try:
            hello, proof = greet(channel)
            caller = hello.caller
            self.listener.trust(channel)
            if hello.identity is not None and self.identity is not None:
                check_identity(hello.identity, self.identity)
            mode = "async" if caller and caller.is_async else self.mode
            welcome = Welcome(
                proof, self.ready, self.shard, self.shards, mode,
                self._backend_name, self._device_id, self.listener.local_address, self._experts,
                fp8_rows=self._fp8_rows,
            )  # fmt: skip
            if caller is None:
                channel.send(welcome)
                channel.send(Report(self.report()))
            elif hello.identity is None:
                channel.send(welcome)
                self._callers.complain(caller, channel.expect(Heartbeat, HANDSHAKE_TIMEOUT_S))
            elif welcome.ready:
                assert self.identity is not None
                check_identity(hello.identity, self.identity)
                with self._ordinals.assigned(caller) as ordinal:
                    channel.send(msgspec.structs.replace(welcome, ordinal=ordinal))
                    self._run_session(channel, caller)
            else:
                channel.send(welcome)
                self.sharing.receive(channel, hello.identity)
        except AfdError as error:
            self._refuse(channel, caller, error)
        except OSError as error:
            log.debug("A connection ended: %r", error)

    def _refuse(self, channel: Channel, caller: Caller | None, error: Exception) -> None:
        if str(error) != self._last_refusal:
            self._last_refusal = str(error)
            log.warning("Refused %s: %s", caller or "a peer", printable(str(error)))
        if isinstance(error, AfdError):
            with contextlib.suppress(OSError):
                channel.send(Refusal(str(error)))
        channel.shutdown()

    def _run_session(self, channel: Channel, caller: Caller) -> None:
        assert self._serving is not None and self.identity is not None
        refuse = functools.partial(self._refuse, channel, caller)
        lend = functools.partial(self.sharing.lend, channel, self.identity, self._serving[0])
        session = Session(caller, channel, *self._serving, self._stopped, refuse, lend)
        self._lifeline.guard(channel.socket)
        with self._callers.in_session(session):
            session.run(SILENT_FOR_TIMEOUTS * self.config.connector_extra_config.peer_timeout_s)
