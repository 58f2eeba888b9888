"""The CPU that an idle deployment uses, and how much later its first token then comes.

Other flags are passed to `afd serve`.
"""

import argparse
import contextlib
import statistics
import time

import psutil

from afdserve.bench.server import server

PROMPT = [[5, 6, 7]]


def cpu_share(child, seconds):
    """The cores that `child` and all that it started use, over the next `seconds`."""

    def used():
        total = 0.0
        for process in child.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--idle-seconds", type=float, default=15)
    parser.add_argument("--repeats", type=int, default=5)
    args, flags = parser.parse_known_args()
    rows = []
    with server(args.model, flags, split=True) as client:
        client.complete(PROMPT, 8)
        for _ in range(args.repeats):
            share = cpu_share(client.child, args.idle_seconds)
            rows.append((share, client.complete(PROMPT, 1), client.complete(PROMPT, 1)))
    share, woken, awake = map(statistics.median, zip(*rows, strict=True))
    print(f"Idle: {share:.1%} of one core.")
    print(f"First token: {1e3 * woken:.0f} ms after idling, {1e3 * awake:.0f} ms straight after.")


if __name__ == "__main__":
    main()
