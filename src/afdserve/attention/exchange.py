"""An attention rank's side of the exchange: its lanes, and its links to the FFN ranks."""

import threading
import time
from collections.abc import Callable, Sequence

import torch

from afdserve.attention.failover import Failover, Replica
from afdserve.attention.link import Link
from afdserve.attention.links import Links
from afdserve.attention.report import Reporter, own_caller
from afdserve.attention.resident.residents import Residents
from afdserve.attention.shards import ShardDirectory
from afdserve.attention.watchdog import Watchdog
from afdserve.backends import backend_of
from afdserve.backends.base import Backend
from afdserve.backends.cpu import host
from afdserve.config import AfdConfig
from afdserve.errors import ExchangeError
from afdserve.exchange.control.messages import Heartbeat, Identity, StepCounters, Welcome
from afdserve.exchange.lane.base import Lane, LaneContext, Routed, SharedLane
from afdserve.exchange.lane.layout import dtype_of
from afdserve.exchange.transports import shares_lanes, transports_of
from afdserve.exchange.transports.base import AttentionEnd
from afdserve.logs import log
from afdserve.placement import NOBODY, Placement

WATCH_S = 0.1


class Exchange:
    """Construction starts dialling. Then call `connect`, and `compute` for each expert layer."""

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
        peers = [(link.end, welcome) for link in self.links if (welcome := link.welcome)]
        self._has_cpu_rank = any(welcome.backend == host().name for _, welcome in peers)
        homes = [end.lane_home(welcome) for end, welcome in peers]
        home = host() if host() in homes else self.backend
        self._open_lanes(self._shards.placement(self.identity.experts), home)
        self.attachable.set()
        self._wait_for_shards(lambda link: link.attached is not None, started)
        self.ends[0].join(self.links, self.lanes)
        threading.Thread(target=self._watch, name="afd-watch", daemon=True).start()

    def _open_lanes(self, placement: Placement, home: Backend) -> None:
        self.placement = placement
        table = [placement.table] * len(self.identity.layers)
        context = LaneContext(
            self.identity, self.backend, self.lane_tokens, placement.shards,
            torch.tensor(table, dtype=torch.int32, device=self.device), self.check,
            lambda slot: self._failover.ring(slot), halts=self.before_release is not None,
        )  # fmt: skip
        slots = self._links.fix_slots()
        self.lanes = [
            self.ends[0].open_lane(context, number, slots, home)
            for number in range(self.lane_count)
        ]
        shared = [lane.memory for lane in self.lanes if isinstance(lane, SharedLane)]
        self._failover, self._watchdog = Failover(shared), Watchdog(shared, placement.shards)

    @property
    def may_keep_experts(self) -> bool:
        """After `connect`: whether room for them is given, or `auto` could find a use for some."""
        room, config = self.config.resident_experts, self.config
        by_default = self._has_cpu_rank and self.backend.graphs and shares_lanes(config)
        return room.is_given or (room.is_auto and by_default)

    def own_slice(self, rank: int, ranks: int) -> None:
        """Leave all but a slice of the experts to the other `ranks`, which get the same tokens.

        Call it after `connect`, and before `keep_experts`.
        """
        own, owners = self.placement.slice_of(rank, ranks), self.lanes[0].context.owners
        owners[:, : own.start] = owners[:, own.stop :] = NOBODY

    def keep_experts(self, spare: int | None = None) -> int:
        """Keep experts resident as `resident_experts` says. Call it once, after `connect`.

        `spare` is the device memory that they may take, without which `auto` keeps none. Returns
        the bytes that they do take.
        """
        room = self.config.resident_experts
        if self.may_keep_experts and (spare is not None or room.is_given):
            # A link may have been lost since `connect`.
            self._wait_for_shards(lambda link: link.attached is not None, time.monotonic())
            context = self.lanes[0].context
            self._residents = Residents.keep(room, spare, self.links, self.caller, context)
        return self._residents.bytes if self._residents else 0

    def compute(
        self,
        layer: int,
        hidden: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        *,
        lane: int = 0,
        rows: range | None = None,
        meanwhile: Callable[[], None] = lambda: None,
        split: bool = False,
    ) -> torch.Tensor:
        """The routed experts' output for `rows` of the batch (default all), and zeros elsewhere.

        `meanwhile` is called exactly once, while the first piece is with the experts. `split` says
        that the other lane carries the step's other half. `Routed` gives the shapes, and `Lane`
        the rule on `check`.
        """
        if not 0 <= layer < len(self.identity.layers):
            raise ExchangeError(f"There is no expert layer {layer} of {len(self.identity.layers)}.")
        rows = range(len(hidden)) if rows is None else rows
        ids, weights = ids.to(torch.int32).contiguous(), weights.float().contiguous()
        batch = Routed(hidden.contiguous(), ids, weights, split)
        out = (torch.empty_like if len(rows) == len(hidden) else torch.zeros_like)(batch.hidden)
        through = self.lanes[lane]
        if not rows:
            meanwhile()
        for start in range(rows.start, rows.stop, self.lane_tokens):
            piece = range(start, min(start + self.lane_tokens, rows.stop))
            resident = self._dispatch(through, layer, batch, piece)
            if start == rows.start:
                meanwhile()
            through.combine(answer := out[piece.start : piece.stop])
            if resident is not None:
                answer += resident
        return out

    def _dispatch(self, lane: Lane, layer: int, batch: Routed, rows: range) -> torch.Tensor | None:
        """Returns the sum over the picks that this rank computes itself, if it keeps experts."""
        if self._residents and isinstance(lane, SharedLane):
            return self._residents.dispatch(lane, layer, batch, rows)
        lane.dispatch(layer, batch, rows)
        return None

    def warm_up(self) -> None:
        """Run every kernel on padding alone, so that all are loaded before graphs are captured."""
        if self.rings or not shares_lanes(self.config):
            return
        # Resident experts choose their kernels by size, from ranges that each hold a power of two.
        powers = range(self.lane_tokens.bit_length() + 1 if self._residents else 1)
        for tokens in {min(1 << power, self.lane_tokens) for power in powers}:
            with self.device:
                hidden = torch.zeros(
                    tokens, self.identity.hidden_size, dtype=dtype_of(self.identity)
                )
                routing = torch.zeros(tokens, self.identity.top_k)
            for number, lane in enumerate(self.lanes):
                lane.set_padding(tokens, 0)
                self.ring()
                self.compute(0, hidden, routing, routing, lane=number)
                lane.set_padding(0, 0)
        self.ring()  # A capture cannot wait for copies that began before it.
        self.backend.synchronize()
        self.check()

    def ring(self) -> None:
        """Wake the FFN ranks. A rank on a GPU calls this as each step begins, outside graphs."""
        if self._residents:
            self._residents.cache.end_step()
        self._failover.ring_all()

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
