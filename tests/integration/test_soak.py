"""Long-lived ranks under overload and cancelled requests, while other ranks join and leave.

AFD_SOAK_SECONDS sets the duration (default 1200). `pytest -s` shows the usage after each round.
"""

import contextlib
import mmap
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import pytest

from tests.integration.faults import (
    PROMPTS,
    Streams,
    attention_only,
    samples,
    settings,
    shared_memory,
    start_ffn,
)
from tests.integration.servers import SMALL, Servers
from tests.toy import eventually

SECONDS = float(os.environ.get("AFD_SOAK_SECONDS", 1200))
FEWEST_ROUNDS = 3
SEQUENCES, BURST, LENGTH = 8, 24, 8
FREEZES = 3
MEMORY_SLACK = 8 << 20
"""For each process: Python's and malloc's arenas settle, but never to the byte."""
FLAGS = [
    *settings(ffn_replicas=2, connector_extra_config={"peer_timeout_s": 2, "lane_tokens": 64}),
    *SMALL,
]
ATTENTION_FLAGS = ["--max-num-seqs", SEQUENCES, "--no-enable-prefix-caching", *FLAGS]
ROUNDS = [
    ("network", signal.SIGKILL, signal.SIGTERM),
    ("local", signal.SIGTERM, signal.SIGKILL),
    ("network", signal.SIGTERM, signal.SIGKILL),
    ("local", signal.SIGKILL, signal.SIGTERM),
]
"""The guest server's connector, the signal that ends it, and the one that ends the replica."""


class Usage(NamedTuple):
    private_bytes: int
    descriptors: int
    shared_bytes: int

    @classmethod
    def of(cls, process):
        """Descriptors are the fewest seen in a second, since probes come and go."""
        memory, counts = process.memory_info(), []
        for _ in range(10):
            counts.append(process.num_fds())
            time.sleep(0.1)
        shared = sum(size for _, size in shared_memory(process))
        return cls(memory.rss - memory.shared, min(counts), shared)

    def grown_since(self, first):
        limits = first._replace(private_bytes=first.private_bytes + MEMORY_SLACK)
        return [name for name in self._fields if getattr(self, name) > getattr(limits, name)]


class Attention(Servers):
    """An attention server of its own, with the traffic that it gets."""

    def join(self, model, afd_port, connector):
        self.afd_port = afd_port
        self.child = attention_only(self, model, "--connector", connector, *ATTENTION_FLAGS)
        self.streams, self.counts = Streams(self, model), Counter()
        self._draw = random.Random(0)

    def replicas_lost(self):
        return sum("Lost FFN rank 1" in line for line in self.lines)

    def requests(self, state):
        return samples(self.get("/metrics"))[f"vllm:num_requests_{state}"]

    def burst(self, wanted):
        """Three times the requests that it can run. A third hang up, some while still queued."""
        plan = [(index % len(PROMPTS), index % 3 == 0) for index in range(BURST)]
        with ThreadPoolExecutor(BURST) as pool:
            runs = [
                pool.submit(self.streams.stream, PROMPTS[which], 900, self._draw.randrange(4))
                if cancels
                else pool.submit(self.streams.stream, PROMPTS[which], LENGTH)
                for which, cancels in plan
            ]
            runs[1].result()
            self.counts["overloaded bursts"] += self.requests("waiting") > 0
        for run, (which, cancels) in zip(runs, plan, strict=True):
            tokens = run.result()[:LENGTH]
            assert tokens == wanted[which][: len(tokens) if cancels else LENGTH]
            self.counts["cancelled" if cancels else "whole"] += 1


@contextlib.contextmanager
def traffic(servers, wanted):
    """Bursts on each of `servers`, with pauses as long, so that ranks can start meanwhile."""
    done = threading.Event()

    def repeat(server):
        pause = 0.0
        while not done.wait(pause):
            started = time.monotonic()
            server.burst(wanted)
            pause = min(time.monotonic() - started, 5)

    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(repeat, server) for server in servers]
        try:
            yield
        finally:
            done.set()
    for run in runs:
        run.result()


def wait_for_lanes(experts, wanted):
    eventually(lambda: [e.get("lanes") for e in experts.status().of("ffn")] == wanted, 400)


def one_round(experts, steady, model, wanted, number):
    connector, guests_end, replicas_end = ROUNDS[number % len(ROUNDS)]
    with traffic(steady, wanted), Attention() as guest:
        replica = start_ffn(experts, model, 1, *FLAGS)
        guest.join(model, experts.afd_port, connector)
        with traffic([guest], wanted):
            for _ in range(FREEZES):
                wait_for_lanes(experts, [3, 3])
                lost = [server.replicas_lost() for server in steady]
                replica.process.send_signal(signal.SIGSTOP)
                for server, before in zip(steady, lost, strict=True):
                    eventually(lambda s=server, n=before: s.replicas_lost() > n, 60)
                replica.process.send_signal(signal.SIGCONT)
            wait_for_lanes(experts, [3, 3])
            eventually(lambda: experts.status().of("ffn")[1]["requests"], 120)
            replica.process.send_signal(replicas_end)
            assert experts.supervisor.stop([replica], 30) == ([], [])
        guest.child.process.send_signal(guests_end)
        eventually(lambda: not guest.child.descendants(), 60)
        wait_for_lanes(experts, [2, None])
    for server in steady:
        eventually(lambda s=server: s.requests("running") == s.requests("waiting") == 0)


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 2400)
@pytest.mark.engine
def test_nothing_grows_under_overload_cancellation_and_ranks_that_come_and_go(checkpoint):
    model = checkpoint("qwen3_moe")
    with Servers() as experts, Attention() as near, Attention() as far:
        ffn, steady = start_ffn(experts, model, 0, *FLAGS), [near, far]
        near.join(model, experts.afd_port, "local")
        far.join(model, experts.afd_port, "network")
        wanted = [near.streams.stream(prompt, LENGTH) for prompt in PROMPTS]
        owners = {"ffn": ffn, "local": near.child, "network": far.child}

        def usage():
            family = {
                f"{name} {process.name()} {process.pid}": process
                for name, child in owners.items()
                for process in child.descendants()
            }
            with ThreadPoolExecutor(len(family)) as pool:
                return dict(zip(family, pool.map(Usage.of, family.values()), strict=True))

        started, history = time.monotonic(), []
        while time.monotonic() - started < SECONDS or len(history) < FEWEST_ROUNDS:
            one_round(experts, steady, model, wanted, len(history))
            history.append(usage())
            print(f"soak: round {len(history)} ended at {time.monotonic() - started:.0f} s")
            print(*(f"soak:   {name}: {used}" for name, used in history[-1].items()), sep="\n")
            print(f"soak:   {dict(near.counts + far.counts)}")

        failovers = [entry["failovers"] for entry in experts.status().of("attention")]
        print(f"soak: {sum(failovers)} failovers")
        assert all(server.counts["overloaded bursts"] for server in steady)
        first, last = history[0], history[-1]
        assert last.keys() == first.keys(), "a long-lived process was replaced"
        grown = {name: last[name].grown_since(first[name]) for name in last}
        assert not any(grown.values()), grown


@pytest.mark.slow
def test_the_soak_would_see_each_kind_of_growth():
    before = Usage.of(psutil.Process())
    with mmap.mmap(-1, 4096), mmap.mmap(-1, 2 * MEMORY_SLACK, mmap.MAP_PRIVATE) as private:
        private.write(bytes(len(private)))
        with open(os.devnull):
            assert Usage.of(psutil.Process()).grown_since(before) == list(Usage._fields)
