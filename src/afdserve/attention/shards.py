"""What an attention rank learns from its FFN ranks: the number of shards, and their experts."""

import threading
import time
from collections.abc import Callable, Sequence

from afdserve.attention.link import Link
from afdserve.errors import ExchangeError, Refused
from afdserve.exchange.control.messages import Welcome
from afdserve.logs import log
from afdserve.placement import Placement

PROGRESS_S = 10.0


class ShardDirectory:
    """Links call `admit`, each on its own thread."""

    def __init__(self, count: int | None) -> None:
        self.count = count
        """Unless it was given, None until the first FFN rank says."""
        self._held: dict[int, tuple[int, ...]] = {}
        self._reached: dict[Link, str] = {}
        """The `local_address`, unique to a process, at which each link last arrived."""
        self._lock = threading.Lock()

    def admit(self, link: Link, welcome: Welcome) -> None:
        with self._lock:
            self.count = self.count or welcome.shards
            for other, address in self._reached.items():
                if other is not link and address == welcome.local_address:
                    raise Refused(f"it is the same process as {other}. List each FFN rank once")
            self._reached[link] = welcome.local_address
            if welcome.shards != self.count or welcome.shard >= welcome.shards:
                raise Refused(
                    f"num_ffn_ranks differs: attention has {self.count}, the FFN rank has "
                    f"{welcome.shards}. Give every rank the same number"
                )
            if self._held.setdefault(welcome.shard, welcome.experts) != welcome.experts:
                raise Refused(
                    f"it holds other experts than the first rank of shard {welcome.shard} did. "
                    "Give a shard's replicas and replacements the same experts"
                )

    def placement(self, experts: int) -> Placement:
        """Call once a rank of every shard was admitted."""
        return Placement(experts, [self._held[shard] for shard in range(self.count or 0)])

    def wait_for_all(
        self,
        links: Callable[[int], Sequence[Link]],
        serves: Callable[[Link], bool],
        started: float,
        timeout_s: float,
    ) -> None:
        """Until every shard has a link that `serves`. `links` gives those for so many shards."""
        report_at = time.monotonic() + PROGRESS_S / 5
        while True:
            shards = self.count or 1
            known = links(shards)
            for link in known:
                if link.refused:
                    raise Refused(f"Cannot work with {link}: {link.problem}.")
            # Read once, since the links' threads go on meanwhile.
            serving = {x: w.shard for x in known if serves(x) and (w := x.welcome)}
            served = set(serving.values())
            if shards != (self.count or 1):
                continue
            if len(served) == shards == self.count:
                return
            missing = "; ".join(f"{x} ({x.problem})" for x in known if x not in serving)
            if not missing:
                raise Refused(
                    f"No FFN rank among {', '.join(str(x.endpoint) for x in known)} holds "
                    f"shard {min(set(range(shards)) - served)} of {shards}. List every FFN rank."
                )
            if time.monotonic() > started + timeout_s:
                raise ExchangeError(
                    f"Gave up after {timeout_s:g} s on {missing}. "
                    "Start it, or raise afd_process_group_timeout_s."
                )
            if time.monotonic() > report_at:
                log.info("Waiting for %s", missing)
                report_at += PROGRESS_S
            time.sleep(0.02)
