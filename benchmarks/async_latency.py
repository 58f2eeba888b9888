"""Short requests on one attention rank, beside a stream of long prefills on another.

Runs 2A1F in sync mode, then in async mode. Other flags are passed to `afd serve`.
"""

import argparse
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from afdserve.bench.server import server

SHORT_PROMPT, SHORT_TOKENS = 8, 4


def measure(client, long_prompt, requests):
    draw, done = random.Random(0), threading.Event()

    def prompt(length):
        return [[draw.randrange(3, 1000) for _ in range(length)]]

    def prefills():
        count = 0
        while not done.is_set():
            client.complete(prompt(long_prompt), 1, engine=0)
            count += 1
        return count

    client.complete(prompt(long_prompt), 1, engine=0)
    client.complete(prompt(SHORT_PROMPT), SHORT_TOKENS, engine=1)
    with ThreadPoolExecutor(1) as pool:
        started, stream = time.perf_counter(), pool.submit(prefills)
        try:
            short = [
                client.complete(prompt(SHORT_PROMPT), SHORT_TOKENS, 1) for _ in range(requests)
            ]
        finally:
            done.set()
        prefilled = stream.result() * long_prompt / (time.perf_counter() - started)
    p95 = statistics.quantiles(short, n=20, method="inclusive")[-1]
    return 1e3 * statistics.median(short), 1e3 * p95, requests / sum(short), prefilled


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--long-prompt", type=int, default=2000)
    parser.add_argument("--requests", type=int, default=100)
    args, flags = parser.parse_known_args()
    rows = {}
    for mode, switch in (("sync", []), ("async", ["--async"])):
        with server(args.model, ["--attention", 2, *switch, *flags], split=True) as client:
            rows[mode] = measure(client, args.long_prompt, args.requests)
    print("mode   short p50 ms  short p95 ms  short requests/s  prefill tokens/s")
    for mode, (p50, p95, rate, prefilled) in rows.items():
        print(f"{mode:6} {p50:12.0f} {p95:13.0f} {rate:17.2f} {prefilled:17.0f}")


if __name__ == "__main__":
    main()
