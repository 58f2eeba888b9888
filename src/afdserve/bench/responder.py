"""Simulated FFN ranks: one host process that answers real lanes with zeros, and uses no GPU."""

import os
import subprocess
import sys
import time
from typing import Any

import torch

from afdserve.attention.exchange import Exchange
from afdserve.backends.memory import HostRegion
from afdserve.exchange.lane import layout
from afdserve.exchange.lane.base import SharedLane
from afdserve.placement import Placement


class SimulatedExchange(Exchange):
    """An exchange whose shards are all the responder. Its links dial ports where nobody listens."""

    skips = False
    """Whether to leave the experts and the exchange out altogether."""

    def connect(self) -> None:
        experts, shards = self.identity.experts, self.config.shards()
        held = [range(shard, experts, shards) for shard in range(shards)]
        self._open_lanes(Placement(experts, held), self.backend)
        for link in self.links:
            link.wanted = False
        self._settings = HostRegion(8)
        descriptors = [self._settings.fd]
        for lane in self.lanes:
            assert isinstance(lane, SharedLane)
            for shard in range(shards):
                lane.memory.holds[shard] = shard
            lane.memory.payload.data.zero_()
            descriptors += [lane.memory.control.fd, lane.doorbell.fd]
        # A process, because a thread would wait for the engine to let go of the interpreter.
        command = [sys.executable, "-m", __name__]
        command += map(str, (os.getpid(), int(self.rings), shards, *descriptors))
        self._responder = subprocess.Popen(command, pass_fds=descriptors)

    def keep_experts(self, spare: int | None = None) -> int:
        return 0

    def delay_answers(self, seconds: float) -> None:
        self._settings.view.cast("q")[0] = int(seconds * 1e9)

    def compute(self, layer: int, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self.skips:
            return super().compute(layer, hidden, *args, **kwargs)
        kwargs["meanwhile"]()
        return hidden


def _respond(parent: int, rings: int, shards: int, settings: int, *descriptors: int) -> None:
    """All shards answer in two copies, so that more of them add no time of their own."""
    delay, lanes = HostRegion(8, settings).view.cast("q"), []
    for control, doorbell in zip(descriptors[::2], descriptors[1::2], strict=True):
        view = HostRegion(layout.ROUTING_AT, control).view
        requests, stamps = (view[at:][: 8 * shards] for at in (layout.REQUEST_AT, layout.STAMP_AT))
        wakes = view[layout.WAKE_AT :][:shards]
        lanes.append((requests.cast("q"), stamps, wakes, doorbell, [0], [0]))
    clock = time.perf_counter_ns
    while os.getppid() == parent:
        for _ in range(1 if rings else 10_000):
            for words, stamps, wakes, doorbell, due, answered in lanes:
                # The shards that are asked have the same word, and the others a smaller one.
                if words[0] <= answered[0] or not layout.tokens_of(word := max(words)):
                    continue
                if delay[0]:
                    due[0] = due[0] or clock() + delay[0]
                    if clock() < due[0]:
                        continue
                stamps[:] = word.to_bytes(8, sys.byteorder) * shards
                wakes[:] = bytes([layout.wake_value(layout.layer_of(word))]) * shards
                answered[0], due[0] = word, 0
                if rings:
                    os.eventfd_write(doorbell, 1)
        if rings:
            time.sleep(1e-5)  # The engine computes on these cores.


if __name__ == "__main__":
    _respond(*map(int, sys.argv[1:]))
