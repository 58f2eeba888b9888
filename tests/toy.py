"""A toy model's experts, served by real FFN ranks with no vLLM, for testing the exchange.

python -m tests.toy SETTINGS_JSON RANK DEVICE   runs one FFN rank
"""

import contextlib
import json
import os
import signal
import sys
import threading
import time

import torch

from afdserve.attention.exchange import Exchange
from afdserve.config import parse_config
from afdserve.exchange.control.messages import Identity
from afdserve.experts.cpu import CpuExperts
from afdserve.experts.host_copy import HostCopy
from afdserve.experts.reference import ExpertWeights, reference_experts
from afdserve.ffn import loop
from afdserve.ffn.rank import FfnRank
from afdserve.ffn.warm_up import ready_executor
from afdserve.launch.supervisor import Supervisor
from afdserve.monitor.status import read_status
from afdserve.placement import shard_experts
from afdserve.ports import free_ports

HIDDEN, WIDTH, EXPERTS, TOP_K, LAYERS = 48, 16, 7, 3, 3
IDENTITY = Identity("toy", "float32", None, HIDDEN, EXPERTS, TOP_K, ("a", "b", "c"))
CPU = torch.device("cpu")


def weights(layer, held=range(EXPERTS), device=CPU):
    draw = torch.Generator().manual_seed(layer)
    up = torch.randn(EXPERTS, 2 * WIDTH, HIDDEN, generator=draw) / HIDDEN**0.5
    down = torch.randn(EXPERTS, HIDDEN, WIDTH, generator=draw) / WIDTH**0.5
    return ExpertWeights(*(part[list(held)].to(device) for part in (up, down)))


def batch(tokens, seed=0, device=CPU):
    draw = torch.Generator().manual_seed(seed)
    shares, ids = torch.rand(tokens, EXPERTS, generator=draw).topk(TOP_K)
    hidden = torch.randn(tokens, HIDDEN, generator=draw)
    return hidden.to(device), ids.int().to(device), shares.to(device)


def expected(layer, *request):
    return reference_experts(weights(layer), *(part.cpu() for part in request))


def assert_answers(exchange, tokens, seed=0, layer=0, lane=0):
    request = batch(tokens, seed, exchange.device)
    exchange.ring()
    answer = exchange.compute(layer, *request, lane=lane).cpu()
    exchange.check()
    torch.testing.assert_close(answer, expected(layer, *request), atol=1e-4, rtol=1e-4)


def dense_layer(held):
    """The same sum with no data-dependent shapes, so that a graph can hold it."""

    def layer(hidden, ids, shares):
        experts = torch.arange(len(held.up), device=ids.device)
        share = ((ids[:, :, None] == experts) * shares[:, :, None]).sum(1)
        gate, up = torch.einsum("th,enh->ten", hidden, held.up).chunk(2, -1)
        active = torch.nn.functional.silu(gate) * up * share[:, :, None]
        return torch.einsum("ten,ehn->th", active, held.down)

    return layer


def executor(rank, device=CPU, before=lambda: None, held=None):
    held = held or shard_experts(rank.shard, rank.shards, EXPERTS)
    layers = [dense_layer(weights(layer, held, device)) for layer in range(LAYERS)]
    hooked = [lambda *args, layer=layer: (before(), layer(*args))[1] for layer in layers]
    return ready_executor(hooked, held, IDENTITY, device)


def eventually(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return result


class Deployment(contextlib.ExitStack):
    """Toy ranks that share one set of settings, and are all stopped on leaving."""

    def __init__(self, **settings):
        super().__init__()
        self.settings = {"port": free_ports(8), "afd_process_group_timeout_s": 90, **settings}
        self.config = parse_config(self.settings)
        self._supervisor = None

    def ffn(self, rank=0, identity=IDENTITY, before=lambda: None, held=None, **settings):
        """An FFN rank on a thread. `before` is called ahead of each computation."""
        server = FfnRank(parse_config({**self.settings, **settings}), rank)
        server.identify(identity)
        return self._serve(server, executor(server, CPU, before, held))

    def sharing_ffn(self, rank=0, identity=IDENTITY, starting=lambda server: None):
        """One that computes from a host copy, which it loads unless it can take one over."""
        server = FfnRank(self.config, rank)
        server.identify(identity)
        starting(server)
        server.took_over = server.sharing.take_over(identity) is not None
        if not server.took_over:
            server.sharing.copy = HostCopy.taking([weights(layer) for layer in range(LAYERS)])
        banks = list(map(CpuExperts, server.sharing.copy.layers()))
        return self._serve(server, ready_executor(banks, range(EXPERTS), identity, CPU))

    def _serve(self, server, executor):
        thread = threading.Thread(target=server.serve, args=(executor, CPU))
        thread.start()
        self.callback(thread.join, 10)
        self.callback(server.stop)
        eventually(lambda: server.ready)
        return server

    def ffn_process(self, rank=0, device="cpu", prefix=(), **env):
        if self._supervisor is None:
            self._supervisor = self.enter_context(Supervisor())
        command = [*prefix, sys.executable, "-m", __name__, json.dumps(self.settings), str(rank)]
        env = {**os.environ, "OMP_NUM_THREADS": "1", **env}
        return self._supervisor.start(f"ffn {rank}", [*command, device], env, print)

    def attention(self, rank=0, identity=IDENTITY, device=CPU, lanes=1, connect=True, **settings):
        config = parse_config({**self.settings, **settings})
        exchange = Exchange(config, identity, rank, device, lane_count=lanes)
        self.callback(exchange.close)
        if connect:
            exchange.connect()
            exchange.ready = True
        return exchange

    def status(self):
        return read_status(self.config)


def main():
    settings, rank, device = sys.argv[1:]
    server = FfnRank(parse_config(json.loads(settings)), int(rank))
    server.identify(IDENTITY)
    signal.signal(signal.SIGTERM, lambda *_: server.stop())
    hooks = []
    server.ballast = b"\1" * int(float(os.environ.get("TOY_BALLAST_GIB", 0)) * 2**30)
    if "TOY_HANGS" in os.environ:
        loop.DEVICE_TIMEOUT_S, hooks = 1.0, [threading.Event().wait]
    server.serve(executor(server, torch.device(device), *hooks), torch.device(device))
    os._exit(0)


if __name__ == "__main__":
    main()
