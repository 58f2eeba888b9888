"""An attention rank's lanes, the links that keep them served, and its failure if they cannot."""

import threading
import time
from collections.abc import Callable, Sequence

import torch

from afdserve.attention.failover import Failover, Replica
from afdserve.attention.link import Link
from afdserve.attention.links import Links
from afdserve.attention.report import Reporter, own_caller
from afdserve.attention.resident.residents import Residents
from afdserve.attention.shards import ShardDirectory, all_take_fp8_rows
from afdserve.attention.watchdog import Watchdog
from afdserve.backends import backend_of
from afdserve.backends.base import Backend
from afdserve.backends.cpu import host
from afdserve.config import AfdConfig
from afdserve.errors import ExchangeError
from afdserve.exchange.control.messages import Heartbeat, Identity, StepCounters, Welcome
from afdserve.exchange.lane.base import Lane, LaneContext, SharedLane
from afdserve.exchange.transports import shares_lanes, transports_of
from afdserve.exchange.transports.base import AttentionEnd
from afdserve.logs import log
from afdserve.placement import Placement

WATCH_S = 0.1


class Connections:
    """The part of `Exchange` that other threads drive. Construction starts dialling."""

    placement: Placement
    """Known after `connect`."""

    def __init__(
        self,
        config: AfdConfig,
        identity: Identity,
        rank: int,
        device: torch.device,
        *,
        lane_count: int = 1,
        max_tokens: int | None = None,
    ) -> None:
        self.config, self.identity = config, identity
        self.device, self.backend = device, backend_of(device)
        self.caller, self._started = own_caller(config, rank), time.monotonic()
        limit = config.connector_extra_config.lane_tokens
        self.lane_count, self.lane_tokens = lane_count, min(limit, max_tokens or limit)
        self.rings = not self.backend.graphs
        """Whether dispatch wakes the FFN ranks. If not, call `ring` as each step begins."""
        self.counters = StepCounters()
        self.layer_picks = 0
        """Those of resident layers, which never come here. The rank's owner counts them."""
        self.ready = False
        """Whether the rank reports itself as ready; its owner sets it after warming up."""
        self.before_release: Callable[[str], None] | None = None
        """Must end the process. If set, no stream goes on without its answer: this is called."""
        self.ends: Sequence[AttentionEnd] = [
            transport.attention_end(config, identity, self.backend)
            for transport in transports_of(config)
        ]
        self.lanes: Sequence[Lane] = []
        self.attachable, self.closed = threading.Event(), threading.Event()
        self._shards = ShardDirectory(config.num_ffn_ranks)
        self._failover, self._watchdog = Failover([]), Watchdog([], 0)
        self._failure: str | None = None
        self._has_cpu_rank = False
        self._residents: Residents | None = None
        self._links = Links(self)
        self.links = self._links.all
        self._links.dial(len(config.endpoints()))
        self._reporter = Reporter(self.caller, self.heartbeat)

    def _links_for(self, shards: int) -> list[Link]:
        """Without `ffn_endpoints`, the first FFN rank says how many follow it."""
        self.check()
        if not self.config.ffn_endpoints:
            self._links.dial(shards * self.config.ffn_replicas)
        return self.links

    def _wait_for_shards(self, serves: Callable[[Link], bool], started: float) -> None:
        timeout_s = self.config.afd_process_group_timeout_s
        self._shards.wait_for_all(self._links_for, serves, started, timeout_s)

    def connect(self) -> None:
        """Wait until every shard is served, within `afd_process_group_timeout_s`."""
        started = time.monotonic()
        self._links.start_finding()
        self._wait_for_shards(lambda link: link.welcome is not None, started)
        settings, asked_at = self.config.connector_extra_config, time.monotonic()
        allowed = self.backend.quantises_rows and settings.fp8_rows and not settings.network_fp8
        fp8_rows = allowed and all_take_fp8_rows(self.links)
        started += time.monotonic() - asked_at  # That wait is for replicas, which may stay away.
        peers = [(link.end, welcome) for link in self.links if (welcome := link.welcome)]
        self._has_cpu_rank = any(welcome.backend == host().name for _, welcome in peers)
        homes = [end.lane_home(welcome) for end, welcome in peers]
        home = host() if host() in homes else self.backend
        self._open_lanes(self._shards.placement(self.identity.experts), home, fp8_rows=fp8_rows)
        self.attachable.set()
        self._wait_for_shards(lambda link: link.attached is not None, started)
        self.ends[0].join(self.links, self.lanes)
        threading.Thread(target=self._watch, name="afd-watch", daemon=True).start()

    def _open_lanes(self, placement: Placement, home: Backend, *, fp8_rows: bool = False) -> None:
        self.placement = placement
        table = [placement.table] * len(self.identity.layers)
        slots, far = self._links.fix_slots(), tuple(x.slot for x in self.links if x.is_far)
        context = LaneContext(
            self.identity, self.backend, self.lane_tokens, placement.shards,
            torch.tensor(table, dtype=torch.int32, device=self.device), self.check,
            lambda slot: self._failover.ring(slot), halts=self.before_release is not None,
            common=far if len(far) > self.identity.top_k else (), fp8_rows=fp8_rows,
        )  # fmt: skip
        self.lanes = [
            self.ends[0].open_lane(context, number, slots, home)
            for number in range(self.lane_count)
        ]
        shared = [lane.memory for lane in self.lanes if isinstance(lane, SharedLane)]
        self._failover, self._watchdog = Failover(shared), Watchdog(shared, placement.shards)

    def check(self) -> None:
        """Raise if any answer was missing. Call it after the device has finished a step."""
        self._notice_fault()
        if self._failure is not None:
            raise ExchangeError(self._failure)

    def _notice_fault(self) -> None:
        if self._watchdog.faulted:
            self.fail(
                "A step woke without its experts' answer, so its tokens were discarded. See the "
                "FFN ranks' logs, and restart this server."
            )

    def fail(self, reason: str) -> None:
        """End the exchange for good, releasing whatever waits."""
        if self._failure is None:
            if self.before_release is not None:
                self.before_release(reason)
            self._failure = reason

    def close(self) -> None:
        """Disconnect. The lanes stay mapped, because a graph may still refer to them."""
        self.before_release = None
        self.fail("The attention rank is shutting down.")
        self.closed.set()
        self.attachable.set()
        self._reporter.close()
        for link in self.links:
            link.close()
        for end in self.ends:
            end.close()

    def _watch(self) -> None:
        patience = self.config.recovery_timeout_s
        while self._failure is None:
            self.closed.wait(WATCH_S)
            self._notice_fault()
            self._watchdog.repeat_lost_wakes()
            for shard, seconds in self._watchdog.stalls(time.monotonic()):
                if seconds > patience:
                    self.fail(
                        f"No FFN rank has served {self.placement.describe(shard)} for "
                        f"{patience:g} s. Restart that rank, or raise recovery_timeout_s."
                    )
        # Every dispatch clears its wake words, so a failed step must be released layer by layer.
        quiet_until = time.monotonic() + 1.0
        while not self.rings and (not self.closed.is_set() or time.monotonic() < quiet_until):
            self._watchdog.release()
            time.sleep(0.001)

    # The rest is `LinkOwner`.

    def link_starting(self, welcome: Welcome) -> None:
        if self._residents:
            self._residents.source.offer(welcome)

    def admit(self, link: Link, welcome: Welcome) -> None:
        self._shards.admit(link, welcome)

    def heartbeat(self) -> Heartbeat:
        transports = sorted({link.transport for link in self.links if link.attached})
        counters = self.counters
        counters.sent_picks = sum(lane.sent_picks for lane in self.lanes)
        cached, fetched, _ = self._residents.cache.pick_counts() if self._residents else (0, 0, 0)
        counters.resident_picks, counters.fetched_picks = self.layer_picks + cached, fetched
        return Heartbeat(
            self.ready, transports, counters, self._shards.answer_seconds,
            self._shards.unserved(self.links), time.monotonic() - self._started,
        )  # fmt: skip

    def count_answers(self, shard: int, seconds: float) -> None:
        self._shards.count_answers(shard, seconds)

    def link_serving(self, link: Link) -> None:
        welcome = link.welcome
        assert welcome is not None and link.attached is not None
        if link.doorbell is not None:
            replica = Replica(welcome.shard, welcome.local_address, welcome.ordinal, link.doorbell)
            self._failover.add(link.slot, replica)
        log.info(
            "%s serves %s in %s mode, by the %s transport (%s)", link,
            self.placement.describe(welcome.shard), welcome.mode, link.transport,
            link.attached.backend,
        )  # fmt: skip

    def link_lost(self, link: Link) -> bool:
        if self.closed.is_set():
            return False
        if not shares_lanes(self.config):
            self.fail(link.lost_for_good(link.problem))
            return False
        log.warning("Lost %s (%s). Requests wait for it or a replica.", link, link.problem)
        self.counters.failovers += self._failover.remove(link.slot)
        return True
