"""What an attention rank learns from its FFN ranks: the number of shards, and their experts."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from afdserve.attention.link import Link
from afdserve.errors import ExchangeError, Refused
from afdserve.exchange.control.messages import MAX_PROBLEM, Unserved, Welcome
from afdserve.exchange.transports.connection import NoRoom
from afdserve.logs import log
from afdserve.placement import Placement

PROGRESS_S = 10.0
REPLICAS_S = 30.0
"""How long replicas that were started together may take to say what rows they take."""


class _Alias(Refused):
    """One name has two addresses for the same FFN rank, which is no mistake of the user's."""


def _check_refusals(links: Sequence[Link], served: set[int]) -> None:
    """Lack of room is an error only once no replica can take that shard, now or after a rest."""
    refusals = {link: link.refusal for link in links}
    full = {link for link, why in refusals.items() if isinstance(why, NoRoom) and not why.passing}
    for link, why in refusals.items():
        if link in full:
            hopeful = [x for x in links if x.shard in (link.shard, None) and x not in full]
            if link.shard in served or any(not isinstance(refusals[x], _Alias) for x in hopeful):
                continue
        elif why is None or isinstance(why, NoRoom | _Alias):
            continue
        raise Refused(f"Cannot work with {link}: {why}.")


def all_take_fp8_rows(links: Sequence[Link]) -> bool:
    """Lanes keep their kind of row, so an FFN rank that has yet to say counts as a no."""
    deadline = time.monotonic() + REPLICAS_S
    while True:
        welcomes = {x: x.welcome for x in list(links) if x.wanted and not x.refused}
        if {welcome.fp8_rows for welcome in welcomes.values() if welcome} != {True}:
            return False
        if not (silent := [link for link, welcome in welcomes.items() if not welcome]):
            log.info("Rows are sent in FP8, as the experts would quantise them.")
            return True
        if time.monotonic() > deadline:
            log.info("Rows are not sent in FP8, since %s is not ready.", silent[0])
            return False
        time.sleep(0.02)


class ShardDirectory:
    """Links call `admit`, `count_answers` and `unserved`, each on its own thread."""

    def __init__(self, count: int | None) -> None:
        self.count = count
        """Unless it was given, None until the first FFN rank says."""
        self._held: dict[int, tuple[int, ...]] = {}
        self._links: set[Link] = set()
        self._seconds: defaultdict[int, float] = defaultdict(float)
        self._lock = threading.Lock()

    def admit(self, link: Link, welcome: Welcome) -> None:
        with self._lock:
            self.count = self.count or welcome.shards
            for other in self._links - {link}:
                if other.process == welcome.local_address:
                    kind = _Alias if other.rank == link.rank else Refused
                    raise kind(f"it is the same process as {other}. List each FFN rank once")
            self._links.add(link)
            link.process = welcome.local_address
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

    def count_answers(self, shard: int, seconds: float) -> None:
        with self._lock:
            self._seconds[shard] += seconds

    @property
    def answer_seconds(self) -> float:
        """The time that requests have spent with the slowest shard, over all connections."""
        with self._lock:
            return max(self._seconds.values(), default=0.0)

    def unserved(self, links: Sequence[Link]) -> tuple[Unserved, ...]:
        served = {link.shard for link in links if link.attached}
        idle = [link for link in links if link.wanted and not link.attached]

        def problem(shard: int) -> str:
            problems = [f"{x}: {x.problem}" for x in idle if x.shard in (shard, None)]
            return "; ".join(problems)[:MAX_PROBLEM] or "no endpoint leads to it"

        return tuple(Unserved(x, problem(x)) for x in range(self.count or 1) if x not in served)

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
            known = [link for link in links(shards) if link.wanted]
            # Read once, since the links' threads go on meanwhile.
            serving = {x: w.shard for x in known if serves(x) and (w := x.welcome)}
            served = set(serving.values())
            _check_refusals(known, served)
            if shards != (self.count or 1):
                continue
            if len(served) == shards == self.count:
                return
            missing = "; ".join(f"{x} ({x.problem})" for x in known if x not in serving)
            if not missing and any(link.target != link.listed for link in known):
                missing = f"an address for shard {min(set(range(shards)) - served)}"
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
