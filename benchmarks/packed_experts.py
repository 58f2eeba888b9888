"""One layer of Qwen3-30B-A3B's shape on the CPU: each packed format against bfloat16.

If kt-kernel is installed, it computes the same weights in its nearest format.
"""

import argparse
import functools
import importlib.util
import statistics
import time

import torch

from afdserve.experts.cpu import CpuExperts
from afdserve.experts.host_copy import HostCopy
from afdserve.experts.reference import ExpertWeights, reference_experts
from tests.experts import packed_cases

EXPERTS, HIDDEN, WIDTH, TOP_K = 128, 2048, 768, 8
ROUNDS = 5
DISTINCT = 4
"""So many experts are drawn, and the rest are copies."""


def seeded_layer(name, device="cpu"):
    if name == "bf16":
        shapes = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
        few = ExpertWeights(*((torch.randn(DISTINCT, *s) / s[1] ** 0.5).bfloat16() for s in shapes))
    else:
        few = packed_cases.seeded_layer(name, DISTINCT, HIDDEN, WIDTH)
    return few.converted(lambda x: torch.cat([x.to(device)] * (EXPERTS // DISTINCT)))


def seeded_requests(tokens, count, device="cpu"):
    """Requests of few tokens take the experts in turn, so that no cache holds their weights."""
    draw, requests = torch.Generator().manual_seed(tokens), []
    for turn in range(count):
        weights, ids = torch.rand(tokens, EXPERTS, generator=draw).topk(TOP_K)
        ids = (torch.arange(TOP_K)[None] + turn * TOP_K) % EXPERTS if tokens == 1 else ids
        hidden = torch.randn(tokens, HIDDEN, generator=draw).bfloat16()
        requests.append([x.to(device) for x in (hidden, ids.int(), weights.softmax(1))])
    return requests


def error_of(kernel, layer, request):
    wanted = reference_experts(layer, request[0].float(), *request[1:])
    return float((kernel(*request) - wanted).norm() / wanted.norm())


def read_bytes(layer, requests):
    touched = statistics.fmean(len(ids.unique()) for _, ids, _ in requests)
    return touched * sum(x[0].nbytes for x in layer.tensors().values())


def as_a_rank(bank):
    """Takes a request, and gives the call that an FFN rank makes for it."""
    load = torch.zeros(EXPERTS, dtype=torch.int64)

    def call_for(request):
        rows = [*request, torch.empty_like(request[0])]
        return lambda: bank.in_place(rows, len(rows[0]), 0, load) or bank(*request)

    return call_for


def as_given(kernel):
    return lambda request: functools.partial(kernel, *request)


def seconds(kernels, requests, summary):
    """The kernels take turns, so that a busy moment of the host costs them alike."""
    times = {name: [] for name in kernels}
    time.sleep(0.2)  # The other library's threads spin for a while.
    for _ in range(ROUNDS):
        for name, call_for in kernels.items():
            calls = [call_for(request) for request in requests]
            calls[-1]()
            for call in calls[:-1]:
                started = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - started)
    return {name: summary(own) for name, own in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    formats = ["fp8", "int4", "int4-32", "int4-zeros", "mxfp4", "nvfp4"]
    parser.add_argument("--formats", nargs="+", choices=packed_cases.FORMATS, default=formats)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 32, 128, 512])
    parser.add_argument("--best", action="store_true", help="the best call, not the median")
    parser.add_argument("--host-copy", action="store_true", help="spread over the NUMA nodes")
    args = parser.parse_args()
    summary = min if args.best else statistics.median
    layers = {name: seeded_layer(name) for name in ["bf16", *args.formats]}
    banks = {
        name: CpuExperts(HostCopy.taking([layer]).layers()[0] if args.host_copy else layer)
        for name, layer in layers.items()
    }
    peers = {}
    if importlib.util.find_spec("kt_kernel"):
        from benchmarks.packed_kt import KERNELS, kt_experts

        known = [name for name in layers if name in KERNELS]
        peers = {name: kt_experts(name, layers[name], TOP_K, max(args.tokens)) for name in known}
    print(f"{torch.get_num_threads()} threads; OMP_NUM_THREADS changes that")
    print("format      tokens       ms    GB/s  over bf16    error    kt ms  over kt  kt error")
    for tokens in args.tokens:
        requests = seeded_requests(tokens, max(EXPERTS // TOP_K // tokens, 3))
        ours = seconds({k: as_a_rank(x) for k, x in banks.items()}, requests, summary)
        theirs = seconds({k: as_given(x) for k, x in peers.items()}, requests, summary)
        sample = [x[:8] for x in requests[0]]
        for name, layer in layers.items():
            took, rate = ours[name], read_bytes(layer, requests) / ours[name] / 1e9
            line = f"{name:12}{tokens:6} {1e3 * took:8.3f} {rate:7.1f} {ours['bf16'] / took:10.2f}"
            line += f" {error_of(banks[name], layer, sample):8.5f}"
            if name in peers:
                line += f" {1e3 * theirs[name]:8.2f} {theirs[name] / took:8.2f}"
                line += f" {error_of(peers[name], layer, sample):9.5f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
