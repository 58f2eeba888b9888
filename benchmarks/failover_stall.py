"""How long streams pause when the FFN rank that serves them is killed and a replica takes over.

Runs 1A1F with two replicas on each transport. Other flags are passed to `afd serve`.
"""

import argparse
import itertools
import os
import random
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from afdserve.bench.server import START_TIMEOUT_S, server
from afdserve.config import parse_config
from afdserve.launch.serve import MAX_RESTARTS
from afdserve.monitor.status import read_status
from afdserve.ports import reserve_ports

STREAMS, PROMPT = 8, 16
WINDOW = 20
"""The tokens of each stream that count, on either side of the kill."""


def wait_for(config, wanted):
    """The FFN ranks' status entries, once `wanted` holds for them."""
    deadline = time.monotonic() + START_TIMEOUT_S
    while not wanted(ranks := read_status(config).of("ffn")):
        if time.monotonic() > deadline:
            raise SystemExit(f"The FFN ranks are stuck: {ranks}")
        time.sleep(0.05)
    return ranks


def one_kill(client, config, tokens, draw):
    """The longest gap between two tokens of any stream, just before the kill and from then on."""
    before = wait_for(config, lambda ranks: [rank.get("lanes") for rank in ranks] == [1, 1])
    prompts = [[draw.randrange(3, 1000) for _ in range(PROMPT)] for _ in range(STREAMS)]
    pace = client.complete(prompts, 2 * WINDOW)
    with ThreadPoolExecutor(STREAMS) as pool:
        runs = pool.map(client.token_times, prompts, [tokens] * STREAMS)
        time.sleep(draw.uniform(1, 2) * pace)
        _, busy = max(
            (now["requests"] - then["requests"], now["pid"])
            for now, then in zip(read_status(config).of("ffn"), before, strict=True)
        )
        killed = time.perf_counter()
        os.kill(busy, signal.SIGKILL)
    usual, stall = [], []
    for times in runs:
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        at = sum(arrival < killed for arrival in times) - 1
        if not 0 < at < len(gaps) - WINDOW:
            raise SystemExit("The kill missed the middle of a stream. Raise --tokens.")
        usual += gaps[max(at - WINDOW, 0) : at]
        stall += gaps[at : at + WINDOW]
    wait_for(config, lambda ranks: busy not in [rank["pid"] for rank in ranks])
    return max(usual), max(stall)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--kills", type=int, choices=range(1, MAX_RESTARTS + 1), default=5)
    parser.add_argument("--tokens", type=int, default=400, help="in each stream")
    args, flags = parser.parse_known_args()
    rows, draw = {}, random.Random(0)
    for connector in ("local", "network"):
        with reserve_ports(2) as port:
            ours = ["--ffn-replicas", 2, "--connector", connector, "--afd-port", port]
            with server(args.model, [*ours, *flags], split=True) as client:
                config = parse_config({"port": port, "ffn_replicas": 2})
                kills = [one_kill(client, config, args.tokens, draw) for _ in range(args.kills)]
        rows[connector] = zip(*kills, strict=True)
    print(
        f"Longest gap between tokens in ms, over {args.kills} kills; load {os.getloadavg()[1]:.1f}"
    )
    print("connector  before: median  worst   after: median  worst")
    for connector, sides in rows.items():
        cells = [f"{1e3 * statistics.median(gaps):15.0f} {1e3 * max(gaps):6.0f}" for gaps in sides]
        print(f"{connector:9}", *cells)


if __name__ == "__main__":
    main()
