"""One steady tenant, while others join and are killed, frozen or stopped at random moments."""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch

from afdserve.errors import AfdError
from afdserve.exchange.transports.collective.ffn_end import PATIENCE
from tests import toy
from tests.toy import Deployment, assert_answers, eventually

GUESTS, WARM_UP, AT_ONCE = 200, 16, 4
FAULTS = ("killed", "stopped", "frozen, then killed", "frozen, then stopped")
MEMORY_SLACK = 8 << 20
"""Python's and malloc's arenas settle, but never to the byte."""
SETTLED_S = 6 * PATIENCE.total_seconds()
"""Longer than Gloo holds a thread for a guest that died in mid-meeting."""
FORKS = multiprocessing.get_context("forkserver")
REAPING = threading.Lock()
"""Starting a process also collects the others' statuses, which can be read only once."""


class Usage(NamedTuple):
    descriptors: int
    threads: int
    lanes_mapped: int

    @classmethod
    def of(cls, process):
        maps = Path(f"/proc/{process.pid}/maps").read_text()
        return cls(process.num_fds(), process.num_threads(), maps.count("afd-lane"))


def guest(settings, number, progress):
    """Says when it begins to dial, and when it has its first answer. A wrong one is status 1."""
    torch.set_num_threads(1)
    draw = random.Random(number)
    with contextlib.suppress(AfdError), Deployment(**settings) as d:
        signal.signal(signal.SIGTERM, lambda *_: (d.close(), os._exit(0)))
        progress.send("dialling")
        exchange = d.attention(lanes=1 + number % 2)
        for step in itertools.count():
            tokens = draw.choice([1, 7, 300, 4096])
            assert_answers(exchange, tokens, step, step % toy.LAYERS, step % exchange.lane_count)
            if not step:
                progress.send("answered")


def visit(settings, number):
    draw = random.Random(number)
    fault, stages = draw.choice(FAULTS), draw.randint(1, 2)
    heard, progress = FORKS.Pipe(duplex=False)
    process = FORKS.Process(target=guest, args=(settings, number, progress))
    with REAPING:
        process.start()
    try:
        progress.close()
        for _ in range(stages):
            assert heard.poll(120), f"guest {number} got no further"
            heard.recv()
        time.sleep(draw.uniform(0, 0.3) * draw.random())
        if fault.startswith("frozen"):
            os.kill(process.pid, signal.SIGSTOP)
            time.sleep(draw.uniform(0, 1))
        if fault.endswith("stopped"):
            os.kill(process.pid, signal.SIGCONT)
            process.terminate()
            wait([process.sentinel], 5)
    finally:
        with REAPING:
            process.kill()
            process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"guest {number} failed"
    return fault


@contextlib.contextmanager
def streaming(exchange):
    """Gives the seconds of each step, every one of which is checked."""
    steps, done = [], threading.Event()

    def stream():
        while not done.wait(0.005):
            started, step = time.monotonic(), len(steps)
            assert_answers(exchange, 1 + step % 32, step, step % toy.LAYERS)
            steps.append(time.monotonic() - started)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(stream)
        try:
            yield steps
        finally:
            done.set()
    running.result()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("connector", ["local", "network", "collective"])
def test_200_tenants_come_and_go_and_leave_no_trace(connector):
    FORKS.set_forkserver_preload([__name__])
    with Deployment(connector=connector) as d, ThreadPoolExecutor(AT_ONCE) as pool:
        # Freed blocks then go back to the system, so that what stays resident is in use.
        ffn = d.ffn_process(MALLOC_MMAP_THRESHOLD_="65536", MALLOC_ARENA_MAX="1")
        steady, process = d.attention(), psutil.Process(ffn.process.pid)

        def churn(numbers):
            faults = Counter(pool.map(lambda number: visit(d.settings, number), numbers))
            eventually(lambda: d.status().of("ffn")[0]["lanes"] == 1, 60)
            return faults

        with streaming(steady) as steps:
            eventually(lambda: steps)
            first = Usage.of(process)
            churn(range(GUESTS, GUESTS + WARM_UP))
            eventually(lambda: Usage.of(process) == first, SETTLED_S)
            before = process.memory_info().rss
            faults = churn(range(GUESTS))
            eventually(lambda: Usage.of(process) == first, SETTLED_S)
            grown = process.memory_info().rss - before
        print(f"churn: {dict(faults)}; {first}; {grown / 2**20:+.1f} MiB")
        print(f"churn: {len(steps)} steady steps, the longest {max(steps) * 1e3:.0f} ms")
        assert ffn.alive and steady.counters.failovers == 0 and len(faults) == len(FAULTS)
        assert grown < MEMORY_SLACK
