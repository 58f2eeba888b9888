"""A simulated FFN rank: a host process that answers real lanes with zeros, and uses no GPU."""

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
    """An exchange whose one shard is the responder. Its links dial a port where nobody listens."""

    skips = False
    """Whether to leave the experts and the exchange out altogether."""

    def connect(self) -> None:
        experts = self.identity.experts
        self._open_lanes(Placement(experts, [range(experts)]), self.backend)
        self._settings = HostRegion(8)
        descriptors = [self._settings.fd]
        for lane in self.lanes:
            assert isinstance(lane, SharedLane)
            lane.memory.holds[0] = 0
            lane.memory.payload.data.zero_()
            descriptors += [lane.memory.control.fd, lane.doorbell.fd]
        # A process, because a thread would wait for the engine to let go of the interpreter.
        command = [sys.executable, "-m", __name__, str(int(self.rings)), *map(str, descriptors)]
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


def _respond(rings: int, settings: int, *descriptors: int) -> None:
    delay, lanes = HostRegion(8, settings).view.cast("q"), []
    for control, doorbell in zip(descriptors[::2], descriptors[1::2], strict=True):
        view = HostRegion(layout.ROUTING_AT, control).view
        request, stamp = (view[at:].cast("q") for at in (layout.REQUEST_AT, layout.STAMP_AT))
        lanes.append((request, stamp, view[layout.WAKE_AT :].cast("i"), doorbell, [0]))
    parent, clock = os.getppid(), time.perf_counter_ns
    while os.getppid() == parent:
        for _ in range(1 if rings else 10_000):
            for request, stamp, wake, doorbell, due in lanes:
                if (word := request[0]) == stamp[0] or not layout.tokens_of(word):
                    continue
                if delay[0]:
                    due[0] = due[0] or clock() + delay[0]
                    if clock() < due[0]:
                        continue
                stamp[0], wake[0], due[0] = word, layout.wake_value(layout.layer_of(word)), 0
                if rings:
                    os.eventfd_write(doorbell, 1)
        if rings:
            time.sleep(1e-5)  # The engine computes on these cores.


if __name__ == "__main__":
    _respond(*map(int, sys.argv[1:]))
