"""An attention rank's resident experts: whether it has any, how many, and their use in a layer."""

import itertools
import math
import statistics
from collections.abc import Sequence

import torch

from afdserve.attention.link import Link
from afdserve.attention.resident.cache import (
    ResidentCache,
    copy_experts,
    empty_slots,
    expert_bytes,
    runs_of,
)
from afdserve.attention.resident.host_cache import HostCache
from afdserve.attention.resident.runs import RunCaches
from afdserve.attention.resident.source import ExpertSource
from afdserve.attention.resident.state import MAX_SLOTS, Rates, own_experts
from afdserve.backends.base import Backend
from afdserve.backends.cpu import host
from afdserve.config import GIB, Room
from afdserve.errors import AfdError, ConfigError
from afdserve.exchange.control.messages import Caller
from afdserve.exchange.lane.base import LaneContext, Routed, SharedLane
from afdserve.experts.reference import ExpertWeights
from afdserve.logs import log

ROUNDS = 7
NOTABLE_GAIN = 1.25
TIMED_EXPERTS = 4


def work_bytes(layer: ExpertWeights, picks: int) -> int:
    """What computing so many resident picks takes beside the slots, with rows of 16 bits."""
    return 2 * picks * sum(layer.sizes)


def _borrow(links: Sequence[Link], caller: Caller, context: LaneContext) -> ExpertSource:
    """The experts to keep. Raises `ConfigError`, with the reason alone, if there are none."""
    if context.backend.graphs and context.identity.dtype == "float32":
        raise ConfigError("a GPU keeps only bfloat16 and float16 experts")
    return ExpertSource(links, caller, context.identity)


def slots_for(
    room: Room, layers: list[ExpertWeights], own: range, spare: int | None, picks: int
) -> int:
    """`spare` is the device memory that the slots and their work may take, if that is known."""
    most = len(layers) * len(own)
    size = math.ceil(statistics.fmean(map(expert_bytes, layers)))
    total = sum(len(layer.up) for layer in layers)
    fitting = total if spare is None else max(spare - work_bytes(layers[0], picks), 0) // size
    if room.is_auto:
        return min(fitting, most, MAX_SLOTS)
    slots = min(room.bytes // size if room.bytes else max(round(room.share * total), 1), most)
    if not slots:
        raise ConfigError(
            f"--resident-experts {room} is less than one expert, which takes {size / 2**20:.3g} "
            "MiB. Raise it, or pass 0."
        )
    if slots > fitting:
        raise ConfigError(
            f"--resident-experts {room} needs {(slots - fitting) * size / GIB:.2f} GiB more than "
            "the KV cache leaves. Lower it or --max-model-len, or raise --gpu-memory-utilization."
        )
    return slots


def _seconds_to_fetch(layers: list[ExpertWeights], backend: Backend) -> float:
    count = min(TIMED_EXPERTS, len(layers[0].up))
    target, spans = empty_slots(layers[0], count, backend.device), []
    for turn, layer in zip(range(ROUNDS), itertools.cycle(layers)):
        first = turn * count % (len(layer.up) - count + 1)
        start = backend.mark_time()
        copy_experts(layer, slice(first, first + count), target, slice(None))
        spans.append((start, backend.mark_time()))
    # The best round, as for the cores: a busy start says nothing about serving.
    return min(backend.seconds_between(*span) for span in spans) / count


def _pin(
    source: ExpertSource, timed: list[ExpertWeights], backend: Backend
) -> tuple[list[ExpertWeights], float]:
    """The layers at the device's addresses, and the time to fetch an expert of the `timed` ones."""
    try:
        return source.copy.layers(backend), _seconds_to_fetch(timed, backend)
    except AfdError as error:
        log.warning(
            "The experts in host memory cannot be pinned (%s), so the resident ones never change. "
            "Raise the limit on locked memory, or free some.", error,
        )  # fmt: skip
        return [], math.inf


class Residents:
    def __init__(self, source: ExpertSource, slots: int, context: LaneContext) -> None:
        layers, owners, backend = source.copy.layers(), context.owners, context.backend
        usual = max((layers[run] for run in runs_of(layers)), key=len)
        self.source, self._size = source, expert_bytes(usual[0])
        mapped, self._fetch_s = _pin(source, usual, backend)
        # Each tensor-parallel rank has a link of its own, but they share the cores.
        self._sharers = owners.shape[1] / len(own_experts(owners))
        self._timed = source.shared

        def open_cache(run: slice, own: int) -> ResidentCache:
            if not backend.graphs:
                return HostCache(layers[run], owners[run], own, self._rates())
            from afdserve.attention.resident.stream_cache import StreamCache

            return StreamCache(layers[run], owners[run], own, self._rates(), mapped[run])

        self.cache = cache = RunCaches(layers, slots, open_cache)
        self.bytes = cache.bytes + work_bytes(layers[0], context.capacity * context.identity.top_k)
        """Of device memory, for the slots and their work."""
        log.info(
            "%d of %d experts (%.2f GiB) are resident on %s. Host memory has them all (%.2f GiB); "
            "a missing one is fetched at %.1f GB/s, or computed there at %.1f GB/s.",
            cache.slots, owners.numel(), cache.bytes / GIB, backend.device,
            source.copy.manifest.size / GIB, self._size / self._fetch_s / 1e9,
            self._size / self._timed.send_s / 1e9,
        )  # fmt: skip

    def _rates(self) -> Rates:
        timed = self._timed
        return Rates(self._fetch_s, self._sharers * timed.send_s, self._sharers * timed.pick_s)

    @classmethod
    def keep(
        cls, room: Room, spare: int | None, links: Sequence[Link], caller: Caller,
        context: LaneContext,
    ) -> "Residents | None":  # fmt: skip
        """None if `room` is `auto` and nothing can be kept. A given room is then an error."""
        on_cpu = [x for x in links if (w := x.welcome) and w.backend == host().name]
        try:
            source = _borrow(on_cpu, caller, context)
        except ConfigError as reason:
            if room.is_auto:
                log.info("No experts are resident: %s.", reason)
                return None
            raise ConfigError(
                f"No experts can be resident: {reason}. Change that, or drop --resident-experts."
            ) from None
        layers, picks = source.copy.layers(), context.capacity * context.identity.top_k
        if not (slots := slots_for(room, layers, own_experts(context.owners), spare, picks)):
            log.info("No experts are resident: the KV cache leaves no room.")
            source.copy.region.close()
            return None
        return cls(source, slots, context)

    def end_step(self) -> None:
        """As `ResidentCache.end_step`. It also mends rates that were measured on a busy host."""
        self.cache.end_step()
        self.source.retime_if_due()
        if (timed := self.source.shared) is not self._timed:
            before, self._timed = self._timed, timed
            self.cache.set_rates(self._rates())
            if before.send_s > NOTABLE_GAIN * timed.send_s:
                rate = self._size / timed.send_s / 1e9
                log.info("A missing expert is now computed in host memory at %.1f GB/s.", rate)

    def dispatch(self, lane: SharedLane, layer: int, batch: Routed, rows: range) -> torch.Tensor:
        """As `Lane.dispatch`, and returns the sum over the picks that this rank then owns."""
        part = slice(rows.start, rows.stop)
        self.cache.plan(layer, batch.ids[part], lane.real_rows(batch, rows))
        lane.dispatch(layer, batch, rows)
        picks = lane.picks(len(rows))
        return self.cache.compute(layer, batch.hidden[part], picks, batch.weights[part])
