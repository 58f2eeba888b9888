"""The time for two processes on one GPU to pass a signal there and back, with no work between."""

import argparse
import multiprocessing
import os
import time

TRIPS, REPEATS = 48, 21
PING, PONG = 0, 64


def _side(descriptor_path, leads, barrier, results):
    import torch

    from afdserve.backends import backend_of
    from afdserve.backends.memory import HostRegion

    backend = backend_of(torch.device("cuda", 0))
    region = HostRegion(4096, os.open(descriptor_path, os.O_RDWR))
    words = backend.view(region).view(torch.int32)
    own, other = (words[at : at + 1] for at in ((PING, PONG) if leads else (PONG, PING)))
    own.fill_(0)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for trip in range(1, TRIPS + 1):
            # The signal is a one-word kernel, so the card must switch to each process in turn.
            if leads:
                own.fill_(trip)
            backend.wait_for_value(other.data_ptr(), trip)
            if not leads:
                own.fill_(trip)
    samples = []
    for _ in range(REPEATS):
        barrier.wait(120)
        started = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - started) / TRIPS)
    if leads:
        results.put(sorted(samples)[REPEATS // 2])


def measure():
    """The median round trip in seconds."""
    from afdserve.backends.memory import HostRegion

    region, context = HostRegion(4096), multiprocessing.get_context("spawn")
    path, barrier, results = (
        f"/proc/{os.getpid()}/fd/{region.fd}",
        context.Barrier(2),
        context.Queue(),
    )
    sides = [context.Process(target=_side, args=(path, x, barrier, results)) for x in (True, False)]
    for side in sides:
        side.start()
    try:
        return results.get(timeout=120)
    finally:
        for side in sides:
            side.join(5)
            side.kill()


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{measure() * 1e6:.0f} µs")
