"""An attention rank's side of the exchange: its lanes, and which FFN rank answers each shard."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable

import torch

from afdserve.attention.link import Link
from afdserve.config import AfdConfig
from afdserve.errors import ExchangeError, Refused
from afdserve.exchange.control.messages import Caller, Heartbeat, Identity, StepCounters, Welcome
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.host import HostLane, Lane
from afdserve.exchange.lane.layout import NO_SLOT, Mailbox, layer_of, wake_value
from afdserve.exchange.transports.collective import attention_end as collective
from afdserve.exchange.transports.network.nixl_agent import memory_for
from afdserve.exchange.transports.network.relay import Relay
from afdserve.logs import log
from afdserve.monitor.status import SERVER_ID
from afdserve.placement import shard_experts

WATCH_S = 0.1
PROGRESS_S = 10.0


class Exchange:
    """Construction starts dialling. Then call `connect`, and `compute` for each expert layer.

    Links call the methods from `admit` on, each on its own thread.
    """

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
        self.config, self.identity, self.device = config, identity, device
        server = os.environ.get(SERVER_ID) or secrets.token_hex(8)
        self.caller = Caller(rank, socket.gethostname(), os.getpid(), server)
        limit = config.connector_extra_config.lane_tokens
        self.lane_count, self.lane_tokens = lane_count, min(limit, max_tokens or limit)
        self.collective = config.connector == "collective"
        self.rings = device.type != "cuda"
        self.counters = StepCounters()
        self.ready = False
        """Whether the rank reports itself as ready; its owner sets it after warming up."""
        self.before_release: Callable[[str], None] | None = None
        """Must end the process. If set, no stream goes on without its answer: this is called."""
        self.lanes: list[Lane] = []
        self.mailboxes: list[tuple[Mailbox, Doorbell]] = []
        self.relay = Relay()
        self.attachable, self.closed = threading.Event(), threading.Event()
        self._shards = config.num_ffn_ranks
        self._reached: dict[Link, str] = {}
        """The `local_address`, unique to a process, at which each link last arrived."""
        self._serving: set[Link] = set()
        """The links whose slots name their shard, which alone may be routed to."""
        self._failure: str | None = None
        self._lock = threading.Lock()
        self._doorbells: list[Doorbell] = []
        self._asleep: set[tuple[int, int, int]] = set()
        self._watcher = threading.Thread(target=self._watch, name="afd-watch", daemon=True)
        self.links = [Link(self, *numbered) for numbered in enumerate(config.endpoints())]
        for link in self.links:
            link.start()

    def connect(self) -> None:
        """Wait until every shard is served, within `afd_process_group_timeout_s`."""
        deadline = time.monotonic() + self.config.afd_process_group_timeout_s
        self._wait_for_shards(lambda link: link.welcome is not None, deadline)
        if not self.collective:
            self._open_mailboxes()
        self.attachable.set()
        self._wait_for_shards(lambda link: link.attached is not None, deadline)
        if self.collective:
            self._open_collective_lanes()
        else:
            self._watcher.start()

    def _wait_for_shards(self, serves: Callable[[Link], bool], deadline: float) -> None:
        report_at = time.monotonic() + PROGRESS_S / 5
        while True:
            self.check()
            for link in self.links:
                if link.refused:
                    raise Refused(f"Cannot work with {link}: {link.problem}.")
            shards = self._shards or 1
            if not self.config.ffn_endpoints:
                for rank in range(len(self.links), shards * self.config.ffn_replicas):
                    self.links.append(Link(self, rank, self.config.endpoint(rank)))
                    self.links[-1].start()
            # Read once, since the links' threads go on meanwhile.
            serving = {x: w.shard for x in self.links if serves(x) and (w := x.welcome)}
            served = set(serving.values())
            if shards != (self._shards or 1):
                continue
            if len(served) == shards == self._shards:
                return
            missing = "; ".join(f"{x} ({x.problem})" for x in self.links if x not in serving)
            if not missing:
                raise Refused(
                    f"No FFN rank among {', '.join(str(x.endpoint) for x in self.links)} holds "
                    f"shard {min(set(range(shards)) - served)} of {shards}. List every FFN rank."
                )
            if time.monotonic() > deadline:
                raise ExchangeError(
                    f"Gave up after {self.config.afd_process_group_timeout_s:g} s on {missing}. "
                    "Start it, or raise afd_process_group_timeout_s."
                )
            if time.monotonic() > report_at:
                log.info("Waiting for %s", missing)
                report_at += PROGRESS_S
            time.sleep(0.02)

    def _open_mailboxes(self) -> None:
        assert self._shards is not None
        # A GPU and a CPU on one host meet in pinned host memory.
        beside_cpu = any(
            link.transport == "local" and link.welcome and link.welcome.device_type != "cuda"
            for link in self.links
        )
        where = torch.device("cpu") if beside_cpu else self.device
        # NIXL moves exact rows straight from the lane. FP8 rows are best packed on the device.
        by_network = any(link.transport == "network" for link in self.links)
        if by_network and not self.config.connector_extra_config.network_fp8:
            where = memory_for(where)
        for _ in range(self.lane_count):
            box = Mailbox.allocate(self.identity, self.lane_tokens, len(self.links), where)
            if self.device.type == "cuda":
                from afdserve.exchange.lane.stream import CudaLane

                halts = self.before_release is not None
                lane: CudaLane | HostLane = CudaLane(box, self._shards, self.device, halts=halts)
            else:
                lane = HostLane(box, self._shards, self.ring, self.check)
            self.lanes.append(lane)
            self.mailboxes.append((box, lane.doorbell))

    def _open_collective_lanes(self) -> None:
        timeout_s = self.config.recovery_timeout_s
        shards = [link.welcome.shard for link in self.links if link.welcome]
        if len(set(shards)) != len(self.links):
            raise Refused("The collective connector needs one FFN rank a shard. Drop the replicas.")
        pairs = [
            collective.join_pairs(link, self.lane_count, self.device, timeout_s)
            for link in self.links
        ]
        for index in range(self.lane_count):
            legs = [(link, pair[index]) for link, pair in zip(self.links, pairs, strict=True)]
            self.lanes.append(
                collective.CollectiveLane(
                    index, self.lane_tokens, self.identity, self.device, legs, self.check
                )
            )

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
    ) -> torch.Tensor:
        """The routed experts' output for `rows` of the batch (default all), and zeros elsewhere.

        `meanwhile` is called exactly once, while the first piece is with the experts. `Lane`
        gives the shapes, and the rule on `check`.
        """
        rows = range(len(hidden)) if rows is None else rows
        hidden = hidden.contiguous()
        ids, weights = ids.to(torch.int32).contiguous(), weights.float().contiguous()
        out = torch.empty_like(hidden) if len(rows) == len(hidden) else torch.zeros_like(hidden)
        through = self.lanes[lane]
        if not rows:
            meanwhile()
        for start in range(rows.start, rows.stop, through.capacity):
            piece = range(start, min(start + through.capacity, rows.stop))
            through.post(layer, hidden, ids, weights, piece)
            if start == rows.start:
                meanwhile()
            through.wait(out[piece.start : piece.stop])
        return out

    def ring(self) -> None:
        """Wake the FFN ranks. A rank on a GPU calls this as each step begins."""
        for doorbell in self._doorbells:
            doorbell.ring()

    def check(self) -> None:
        """Raise if any answer was missing. Call it after the device has finished a step."""
        self._notice_fault()
        if self._failure is not None:
            raise ExchangeError(self._failure)

    def _notice_fault(self) -> None:
        if any(box.fault[0] for box, _ in self.mailboxes):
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
        for link in self.links:
            link.close()
        self.relay.close()

    def _watch(self) -> None:
        stalled_since: dict[tuple[int, int, int], float] = {}
        while self._failure is None:
            self.closed.wait(WATCH_S)
            self._notice_fault()
            now = time.monotonic()
            # Once its shard was lost, a request's clock runs until it is answered, so a rank that
            # keeps returning and failing cannot hold it for ever.
            stalled_since = {
                wait: stalled_since.get(wait, now)
                for wait, routed in self._unanswered().items()
                if wait in stalled_since or not routed
            }
            for (_, _, shard), since in stalled_since.items():
                if now - since > self.config.recovery_timeout_s:
                    self.fail(
                        f"No FFN rank has served {self._describe(shard)} for "
                        f"{self.config.recovery_timeout_s:g} s. Restart that rank, or raise "
                        "recovery_timeout_s."
                    )
        # Every post clears its wake words, so a failed step must be released layer by layer.
        quiet_until = time.monotonic() + 1.0
        while not self.rings and (not self.closed.is_set() or time.monotonic() < quiet_until):
            for box, _ in self.mailboxes:
                for shard in range(self._shards or 0):
                    box.wake[shard] = wake_value(layer_of(box.request[0]))
            time.sleep(0.001)

    def _unanswered(self) -> dict[tuple[int, int, int], bool]:
        """For each (lane, request, shard) that lacks its answer, whether any rank is asked."""
        unanswered, asleep = {}, set()
        for lane, (box, _) in enumerate(self.mailboxes):
            request = box.request[0]
            for shard in range(self._shards or 0):
                slot = box.answering_slot(shard, request)
                if slot is None and request:
                    unanswered[lane, request, shard] = box.route[shard] != NO_SLOT
                elif slot is not None and box.wake[shard] != wake_value(layer_of(request)):
                    # A replaced rank's late wake may have overwritten the right one. Seen only
                    # once, it is more likely the next post, which clears it before it publishes.
                    asleep.add((lane, request, shard))
                    if (lane, request, shard) in self._asleep:
                        box.mark_awake(shard, request)
        self._asleep = asleep
        return unanswered

    def _describe(self, shard: int) -> str:
        experts = shard_experts(shard, self._shards or 1, self.identity.experts)
        return f"shard {shard} (experts {experts.start} to {experts.stop - 1})"

    def admit(self, link: Link, welcome: Welcome) -> None:
        with self._lock:
            self._shards = self._shards or welcome.shards
            for other, address in self._reached.items():
                if other is not link and address == welcome.local_address:
                    raise Refused(f"it is the same process as {other}. List each FFN rank once")
            self._reached[link] = welcome.local_address
        if welcome.shards != self._shards or welcome.shard >= welcome.shards:
            raise Refused(
                f"num_ffn_ranks differs: attention has {self._shards}, the FFN rank has "
                f"{welcome.shards}. Give every rank the same number"
            )

    def heartbeat(self) -> Heartbeat:
        transports = sorted({link.transport for link in self.links if link.attached})
        return Heartbeat(self.ready, transports, self.counters)

    def link_serving(self, link: Link) -> None:
        assert link.welcome is not None and link.attached is not None
        log.info(
            "%s serves %s in %s mode, by the %s transport (%s)",
            link, self._describe(link.welcome.shard), link.welcome.mode,
            link.transport, link.attached.backend,
        )  # fmt: skip
        if self.config.async_mode and link.welcome.mode != "async":
            log.warning('%s is not in async mode. Set "async" on the FFN ranks too.', link)
        with self._lock:
            for box, _ in self.mailboxes:
                if box.holds[link.slot] != link.welcome.shard:
                    box.stamp[link.slot] = 0
                    box.holds[link.slot] = link.welcome.shard
            self._serving.add(link)
        self._route()

    def link_lost(self, link: Link) -> None:
        with self._lock:
            self._serving.discard(link)
        if self.closed.is_set():
            return
        if self.collective:
            self.fail(link.lost_for_good(link.problem))
            return
        log.warning("Lost %s (%s). Requests wait for it or a replica.", link, link.problem)
        for box, _ in self.mailboxes:
            request, shard = box.request[0], box.holds[link.slot]
            waiting = request and box.answering_slot(shard, request) is None
            self.counters.failovers += bool(waiting and box.route[shard] == link.slot)
        self._route()

    def _route(self) -> None:
        """Give each shard of each lane to one of its replicas, spreading the lanes over them."""
        with self._lock:
            serving = [(x.slot, x.welcome, x.doorbell) for x in self.links if x in self._serving]
            for shard in range(self._shards or 0):
                seats = {slot: w.seat for slot, w, _ in serving if w and w.shard == shard}
                slots = list(seats) or [NO_SLOT]
                # Each replica numbers its callers in its own order, so all go by the first's.
                for turn, (box, _) in enumerate(self.mailboxes, seats.get(slots[0], 0)):
                    box.route[shard] = slots[turn % len(slots)]
            self._doorbells = [doorbell for _, _, doorbell in serving if doorbell]
        self.ring()
