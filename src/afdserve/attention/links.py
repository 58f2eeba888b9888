"""An attention rank's links: one for each listed endpoint, and more where a name has several
addresses, as a headless Service has. A link's place in the list is its slot in the lanes."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

from afdserve.attention.addresses import is_name, resolve, runs_here
from afdserve.attention.link import Link, LinkOwner
from afdserve.config import MAX_FFN_RANKS, Endpoint
from afdserve.exchange.transports import shares_lanes
from afdserve.logs import log

LOOK_UP_S = 2.0


@functools.lru_cache(MAX_FFN_RANKS)
def _warn_of_no_slot(name: Endpoint, address: str) -> None:
    log.warning("%s has no slot for its replica at %s. Raise spare_replicas.", name, address)


class Links:
    """The rank's own thread calls the methods."""

    def __init__(self, owner: LinkOwner) -> None:
        self.all: list[Link] = []
        self._owner, self._listed, self._slots = owner, 0, MAX_FFN_RANKS
        self._names: list[Link] = []
        """The first link of each endpoint that may lead to replicas."""
        self._lock = threading.RLock()
        self._finder = threading.Thread(target=self._find, name="afd-find", daemon=True)

    def dial(self, count: int) -> None:
        """Have a link to each of the first `count` endpoints."""
        config = self._owner.config
        for rank in range(self._listed, count):
            link = self._add(rank, config.endpoint(rank))
            self._listed = rank + 1
            if is_name(link.endpoint.host) and shares_lanes(config):
                self._names.append(link)

    def _add(self, rank: int, endpoint: Endpoint) -> Link:
        with self._lock:
            self.all.append(link := Link(self._owner, len(self.all), endpoint, rank))
        link.start()
        return link

    def start_finding(self) -> None:
        """Returns once every name has been looked up."""
        if self._names:
            self._look_up()
            self._finder.start()

    def fix_slots(self) -> int:
        """How many slots the lanes need. Graphs hold that number, so it never grows again."""
        spare = self._owner.config.connector_extra_config.spare_replicas if self._names else 0
        with self._lock:
            self._slots = min(len(self.all) + spare, MAX_FFN_RANKS)
        return self._slots

    def _find(self) -> None:
        while not self._owner.closed.wait(LOOK_UP_S):
            self._look_up()

    def _look_up(self) -> None:
        firsts = list(self._names)
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(resolve, [first.listed for first in firsts]))
        with self._lock:
            for first, addresses in zip(firsts, answers, strict=True):
                links = [link for link in self.all if link.rank == first.rank]
                # A name with one address is simply dialled. One with none may be a passing fault.
                if addresses and len(addresses) + len(links) > 2:
                    self._assign(links, addresses)

    def _assign(self, links: list[Link], addresses: list[str]) -> None:
        """Give each address a link. One that is connected stays, even if its address has gone."""
        listed, vacant, free = links[0].listed, list(addresses), []
        peers = {link: link.peer for link in links}
        for link in sorted(links, key=lambda link: peers[link] is None):
            address = peers[link] or link.target.host
            if peers[link] or address in vacant:
                link.aim(Endpoint(address, listed.port))
                vacant = [other for other in vacant if other != address]
            else:
                free.append(link)
        for address in vacant:
            # A frozen rank that has mapped the lanes may yet write to its slot.
            reusable = [link for link in free if not runs_here(link.served_by)]
            if reusable:
                reusable[0].aim(Endpoint(address, listed.port))
                free.remove(reusable[0])
            elif len(self.all) < self._slots:
                self._add(links[0].rank, Endpoint(address, listed.port))
            else:
                _warn_of_no_slot(listed, address)
        for link in free:
            link.wanted = False
