"""A layer of experts on the CPU at the Qwen3-30B-A3B shape, beside the memory's rate.

OMP_NUM_THREADS sets the threads. Each call has new uniform routing and the next of several layers,
so the caches hold none of its weights.
"""

import argparse
import functools
import itertools
import os
import statistics
import time

from afdserve.backends.devices import cpu_tuning

os.environ.update(cpu_tuning())

import torch

from afdserve.experts.cpu import CpuExperts
from afdserve.experts.reference import ExpertWeights, reference_experts

EXPERTS, TOP_K, HIDDEN, WIDTH = 128, 8, 2048, 768
EXPERT_BYTES = 3 * HIDDEN * WIDTH * 2
TOKENS = (1, 8, 32, 128, 512)


def make_layers(count):
    pool = (torch.randn(4 * HIDDEN * WIDTH) * HIDDEN**-0.5).bfloat16()

    def matrices(rows, columns):
        starts = torch.randint(rows * columns, [EXPERTS]).tolist()
        return torch.stack([pool[at : at + rows * columns].view(rows, columns) for at in starts])

    shapes = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
    return [ExpertWeights(*itertools.starmap(matrices, shapes)) for _ in range(count)]


@functools.cache
def requests(tokens):
    hidden = torch.randn(tokens, HIDDEN).bfloat16()
    routes = [torch.rand(tokens, EXPERTS).topk(TOP_K) for _ in range(max(256 // tokens, 2))]
    return [(hidden, ids.int(), weights) for weights, ids in routes]


def mean_seconds(calls, seconds):
    """Of `calls` taken in turn for that long, after one to warm up."""
    times, deadline = [], time.perf_counter() + seconds
    for call in calls:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
        if len(times) > 1 and started > deadline:
            break
    return statistics.mean(times[1:])


def layer_seconds(layers, tokens, seconds):
    turns = zip(itertools.cycle(layers), itertools.cycle(requests(tokens)))
    return mean_seconds((functools.partial(layer, *request) for layer, request in turns), seconds)


def experts_touched(tokens):
    return statistics.mean(len(ids.unique()) for _, ids, _ in requests(tokens))


def memory_rate(weights, seconds):
    """Bytes a second at which torch sums the same memory."""
    sums = itertools.cycle([layer.up.view(torch.float32).sum for layer in weights])
    return weights[0].up.nbytes / mean_seconds(sums, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4, help="1.1 GiB each")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure")
    args = parser.parse_args()
    torch.manual_seed(0)
    weights = make_layers(args.layers)
    layers = [CpuExperts(layer) for layer in weights]
    rate = memory_rate(weights, args.seconds)
    print(f"{torch.get_num_threads()} threads; torch sums memory at {rate / 1e9:.1f} GB/s")
    print("tokens  experts  µs a layer   GB/s  relative error")
    for tokens in TOKENS:
        taken, touched = layer_seconds(layers, tokens, args.seconds), experts_touched(tokens)
        request = requests(tokens)[0]
        got = layers[0](*request)[:1].float()
        wanted = reference_experts(weights[0], *[part[:1] for part in request]).float()
        print(
            f"{tokens:6} {touched:8.1f} {1e6 * taken:11.0f}"
            f" {touched * EXPERT_BYTES / taken / 1e9:6.1f}"
            f" {(got - wanted).norm() / wanted.norm():15.4f}"
        )


if __name__ == "__main__":
    main()
