"""What more shards add to an exchange.

On a CPU, one token with one pick goes to real FFN ranks, whose experts return their input. On a
GPU, a graph of exchanges runs against the host process that `afd bench attention` uses.
"""

import argparse
import contextlib
import multiprocessing

import msgspec
import torch

from afdserve.attention.exchange import Exchange
from afdserve.bench.responder import SimulatedExchange
from afdserve.config import parse_config
from afdserve.ports import reserve_ports
from benchmarks.network_exchange import (
    IDENTITY,
    START_TIMEOUT_S,
    STEP,
    Step,
    interleaved,
    serve,
)

ONE_PICK = msgspec.structs.replace(IDENTITY, top_k=1)
ROUNDS = 101


class OnePickStep:
    """Each exchange picks another expert, so that the shards take turns."""

    def __init__(self, exchange, experts):
        self._exchange = exchange
        self._hidden = torch.ones(1, IDENTITY.hidden_size, dtype=torch.bfloat16)
        draw = torch.Generator().manual_seed(0)
        self._ids = list(torch.randint(experts, (STEP, 1, 1), generator=draw).int())
        self._weights = torch.ones(1, 1)

    def __call__(self):
        for turn, ids in enumerate(self._ids):
            answer = self._exchange.compute(turn % 2, self._hidden, ids, self._weights)
        assert answer.equal(self._hidden)


def open_step(stack, args, shards):
    port = stack.enter_context(reserve_ports(shards))
    settings = {"port": port, "num_ffn_ranks": shards, "connector": args.connector}
    settings["afd_process_group_timeout_s"] = START_TIMEOUT_S
    if args.device == "cuda":
        exchange = SimulatedExchange(parse_config(settings), IDENTITY, 0, torch.device("cuda", 0))
        stack.callback(exchange.close)
        exchange.connect()
        return Step(exchange, args.tokens)
    device = torch.device("cpu")
    for rank in range(shards):
        call = settings, device, ONE_PICK, rank
        process = multiprocessing.get_context("spawn").Process(target=serve, args=call)
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
    exchange = Exchange(parse_config(settings), ONE_PICK, 0, device)
    stack.callback(exchange.close)
    exchange.connect()
    return OnePickStep(exchange, args.experts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--connector", default="local")
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=128, help="on a GPU")
    parser.add_argument("--experts", type=int, default=IDENTITY.experts, help="picked on a CPU")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        times = interleaved({n: open_step(stack, args, n) for n in args.shards}, ROUNDS)
    for shards, time_us in times.items():
        print(f"{shards:3} shards: {time_us:6.1f} µs (x {time_us / times[args.shards[0]]:.2f})")


if __name__ == "__main__":
    main()
