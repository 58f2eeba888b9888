"""How much longer a step takes when its FFN rank is killed and a replica takes over.

The ranks compute the tests' toy model, and the one that is killed also holds `--ballast-gib` of
touched memory, as a real rank holds its experts. The sender steps without a pause.
"""

import argparse
import os
import random
import statistics
import threading
import time

from tests import toy
from tests.toy import Deployment, eventually

TOKENS, WARM_STEPS = 8, 50


def step_seconds(exchange, request):
    started = time.perf_counter()
    for layer in range(toy.LAYERS):
        exchange.compute(layer, *request)
    return time.perf_counter() - started


def one_kill(d, exchange, ballast_gib, draw):
    """The usual step, what the kill added to the longest, and how long the process took to end."""
    victim, request = d.ffn_process(0, TOY_BALLAST_GIB=str(ballast_gib)), toy.batch(TOKENS)
    eventually(lambda: all(link.attached for link in exchange.links), 300)
    usual = statistics.median(step_seconds(exchange, request) for _ in range(WARM_STEPS))
    if not d.status().of("ffn")[0]["requests"]:
        raise SystemExit("The rank to be killed serves no request.")
    delay = draw.uniform(0, 0.3)
    threading.Timer(delay, victim.process.kill).start()
    killed_at, longest = time.perf_counter() + delay, 0.0
    while victim.process.poll() is None or exchange.links[0].attached:
        longest = max(longest, step_seconds(exchange, request))
    ended_s = time.perf_counter() - killed_at
    toy.assert_answers(exchange, TOKENS)
    return usual, longest - usual, ended_s


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ballast-gib", type=float, default=8)
    parser.add_argument("--kills", type=int, default=5)
    args, draw, rows = parser.parse_args(), random.Random(0), {}
    for connector in ("local", "network"):
        with Deployment(ffn_replicas=2, connector=connector) as d:
            d.ffn_process(1)
            exchange = d.attention()
            kills = [one_kill(d, exchange, args.ballast_gib, draw) for _ in range(args.kills)]
        rows[connector] = list(zip(*kills, strict=True))
    print(
        f"In ms, over {args.kills} kills of {args.ballast_gib:g} GiB; load {os.getloadavg()[0]:.1f}"
    )
    print("connector  usual step  added: median  worst  until the process had ended")
    for connector, (usual, added, ended) in rows.items():
        cells = (
            statistics.median(usual),
            statistics.median(added),
            max(added),
            statistics.median(ended),
        )
        print(
            "{:9} {:11.1f} {:14.1f} {:6.1f} {:28.0f}".format(connector, *(1e3 * x for x in cells))
        )


if __name__ == "__main__":
    main()
