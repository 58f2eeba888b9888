"""A `network` exchange over loopback beside `local`, NIXL and a bare socket; and how they scale.

The lanes, relay and FFN ranks are real, and the experts return their input. Every FFN rank and
the bare peer has a process of its own.
"""

import argparse
import contextlib
import multiprocessing
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from afdserve.attention.exchange import Exchange
from afdserve.config import DEFAULT_HOST, parse_config
from afdserve.exchange.control.messages import Identity
from afdserve.exchange.lane import layout
from afdserve.ffn.rank import FfnRank
from afdserve.ffn.warm_up import ready_executor
from afdserve.placement import shard_experts
from afdserve.ports import reserve_ports

IDENTITY = Identity("none", "bfloat16", None, 2048, 128, 8, ("first", "second"))
STEP = 24
"""Exchanges that are timed together, in one graph on a GPU."""
ROUNDS = 11
START_TIMEOUT_S = 300
EXCHANGES = {
    "local": {"connector": "local"},
    "network": {"connector": "network"},
    "network, NIXL": {
        "connector": "network",
        "connector_extra_config": {"network_backend": "nixl"},
    },
    "network, FP8": {"connector": "network", "connector_extra_config": {"network_fp8": True}},
}
BARE = "bare socket"
TENFOLD_TOKENS = (10, 128, 400)
REQUESTS = 200


def serve(config, device, identity=IDENTITY, number=0):
    torch.set_num_threads(1)
    rank = FfnRank(parse_config(config), number)
    rank.identify(identity)
    layers = [lambda hidden, ids, weights: hidden] * len(identity.layers)
    held = shard_experts(rank.shard, rank.shards, identity.experts)
    rank.serve(ready_executor(layers, held, identity, device), device)


def echo(port, size):
    with socket.create_connection((DEFAULT_HOST, port)) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        rows = bytearray(size)
        while peer.recv_into(rows, size, socket.MSG_WAITALL):
            peer.sendall(rows)


class Bare:
    """The rows' bytes to another process and back, on a blocking socket."""

    def __init__(self, peer, size):
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peer, self._rows, self._answer = peer, bytearray(size), bytearray(size)

    def __call__(self):
        for _ in range(STEP):
            self._peer.sendall(self._rows)
            self._peer.recv_into(self._answer, len(self._answer), socket.MSG_WAITALL)


class Step:
    def __init__(self, exchange, tokens):
        self._exchange, self._graph = exchange, None
        draw = torch.Generator().manual_seed(0)
        hidden = torch.randn(tokens, IDENTITY.hidden_size, generator=draw).bfloat16()
        weights, ids = torch.rand(tokens, IDENTITY.experts, generator=draw).topk(IDENTITY.top_k)
        self._request = [part.to(exchange.device) for part in (hidden, ids.int(), weights)]
        self.run(2)
        if exchange.device.type == "cuda":
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self.run(STEP)

    def run(self, count):
        self._exchange.ring()
        for turn in range(count):
            self._answer = self._exchange.compute(turn % len(IDENTITY.layers), *self._request)

    def __call__(self):
        if self._graph is None:
            self.run(STEP)
        else:
            self._exchange.ring()
            self._graph.replay()
            torch.cuda.synchronize()
        self._exchange.check()

    def error(self):
        sent = self._request[0].float()
        return float((self._answer - sent).norm() / sent.norm())


def seconds(function, *args):
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def interleaved(steps, rounds=ROUNDS):
    """The median µs of one exchange for each step, after a round to warm up."""
    samples = [[seconds(step) for step in steps.values()] for _ in range(1 + rounds)][1:]
    medians = map(statistics.median, zip(*samples, strict=True))
    return {name: median / STEP * 1e6 for name, median in zip(steps, medians, strict=True)}


def compare(exchanges, bare, tokens):
    steps = {name: Step(exchange, tokens) for name, exchange in exchanges.items()}
    times = interleaved({BARE: bare, **steps})
    print(f"{f'{tokens} tokens':26}      µs   error")
    for name, time_us in times.items():
        print(f"{name:26} {time_us:7.0f}", f"{steps[name].error():7.4f}" if name in steps else "")
    print(f"network / (local + {BARE}): {times['network'] / (times['local'] + times[BARE]):.2f}")
    print(f"network / NIXL over TCP: {times['network'] / times['network, NIXL']:.2f}")
    for name, step in steps.items():
        assert step.error() <= (0.04 if "FP8" in name else 0), f"{name} gave a wrong answer"


def resident_mib():
    """Of this process and all that it started."""
    me = psutil.Process()
    return sum(process.memory_info().rss for process in [me, *me.children()]) / 2**20


def scale(name, exchange):
    for tokens in TENFOLD_TOKENS:
        few, many = interleaved({n: Step(exchange, n) for n in (tokens, 10 * tokens)}, 3).values()
        print(
            f"{name}: {tokens} tokens {few:.0f} µs, ten times as many {many:.0f} µs "
            f"(x {many / few:.2f})"
        )
    step = Step(exchange, 128)
    step()
    first, before = seconds(step.run, REQUESTS), resident_mib()
    total = first + seconds(step.run, 9 * REQUESTS)
    print(
        f"{name}: {REQUESTS} requests {first * 1e3:.0f} ms, ten times as many {total * 1e3:.0f} ms "
        f"(x {total / first:.2f}); memory {before:.1f} MiB, then {resident_mib():.1f} MiB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--scaling", action="store_true", help="also ten times the load")
    args = parser.parse_args()
    device = torch.device("cuda", 0) if args.device == "cuda" else torch.device("cpu")
    torch.set_num_threads(1)
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:

        def start(*call):
            process = context.Process(target=call[0], args=call[1:])
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)

        size = args.tokens * layout.row_bytes(IDENTITY)
        listener = stack.enter_context(socket.create_server((DEFAULT_HOST, 0)))
        listener.settimeout(START_TIMEOUT_S)
        start(echo, listener.getsockname()[1], size)
        exchanges, first_port = {}, stack.enter_context(reserve_ports(len(EXCHANGES)))
        for port, (name, settings) in enumerate(EXCHANGES.items(), first_port):
            config = {"port": port, "afd_process_group_timeout_s": START_TIMEOUT_S, **settings}
            start(serve, config, device)
            exchanges[name] = Exchange(parse_config(config), IDENTITY, 0, device)
            stack.callback(exchanges[name].close)
        with ThreadPoolExecutor() as pool:
            list(pool.map(Exchange.connect, exchanges.values()))
        bare = Bare(stack.enter_context(listener.accept()[0]), size)
        compare(exchanges, bare, args.tokens)
        if args.scaling:
            for name in ("local", "network"):
                scale(name, exchanges[name])


if __name__ == "__main__":
    main()
