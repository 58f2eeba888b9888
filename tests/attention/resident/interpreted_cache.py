"""StreamCache under Triton's interpreter, where streams are the CPU's and do their work at once.

It is a process of its own because Triton chooses the interpreter as kernels are defined.
"""

import ctypes
import math
import random
import sys
from unittest import mock

import torch

from afdserve.attention.resident import staging
from afdserve.attention.resident.policy_kernels import KernelPolicy
from afdserve.attention.resident.state import FULL_SCORE, CacheState, Rates, copies_in
from afdserve.attention.resident.stream_cache import StreamCache
from afdserve.experts.cuda.card import Card
from afdserve.experts.reference import ACTIVATIONS
from afdserve.placement import NOBODY
from tests.attention.resident import cases
from tests.experts import packed_cases

NAMES = ("Stream", "Event", "stream", "current_stream", "synchronize")


def check(slots, steps, *, count=2, experts=8, hidden=32, width=16, top_k=3, **options):
    layers = cases.seeded_layers(count, experts, hidden, width, torch.float16, **options)
    cache = StreamCache(layers, cases.shard_table(count, experts), slots, cases.RATES, layers)
    cases.check_steps(cache, layers, steps, top_k)
    return cache.pick_counts()


def check_decisions(seed, layers=3):
    """Both policies on any order of layers, with any part of the staged copies under way."""
    draw = random.Random(seed)
    experts, top_k = draw.choice([(5, 2), (12, 3), (40, 6)])
    rates = Rates(draw.choice([5e-5, 2e-4, 2e-3]), 2e-4, 4e-6)
    owners = cases.shard_table(layers, experts)
    owners[:, : seed % 2 * experts // 2] = NOBODY
    state = CacheState(owners, draw.randint(1, 2 * experts), rates)
    state.scores.random_(FULL_SCORE // 2, generator=torch.Generator().manual_seed(seed))
    state.scores[:, ::2] = 0
    kernels, (twin, policy) = KernelPolicy(state, state.totals.clone()), cases.twin_of(state)
    like = cases.seeded_layers(1, experts, 1, 1, torch.float16)[0]
    for step in range(25):
        layer, tokens = draw.randrange(layers), draw.choice([1, 2, 8, 200])
        real = draw.randint(tokens // 2, tokens)
        _, ids, _, real_tokens = cases.seeded_batch(step, tokens, real, top_k, like, torch.float16)
        state.arrived[layer] = twin.arrived[layer] = draw.randrange(4)
        for each, its in ((kernels, state), (policy, twin)):
            each.plan(layer, ids, real_tokens)
            if step % 2 and layer + 1 < layers:
                each.stage(layer + 1, its.fetches)
        cases.check_same(state, twin)
        assert copies_in(state.fetches) == copies_in(twin.fetches)


def check_packed(name, hidden, width, steps, **options):
    layers = [packed_cases.seeded_layer(name, 6, hidden, width, **options)]
    cache = StreamCache(layers, cases.shard_table(1, 6), 3, cases.RATES, layers)
    cases.check_steps(cache, layers, steps, 3, torch.float16)
    return cache.pick_counts()


def replace_cuda():
    mock.patch.multiple(torch.cuda, **{name: getattr(torch.cpu, name) for name in NAMES}).start()
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cpu.Stream.cuda_stream = 0
    staging.copy_from_host = lambda target, source, size, _: ctypes.memmove(target, source, size)
    torch.Tensor.pin_memory = lambda self: self
    Card.of = lambda device: Card(99 * 1024, 2)


def briefly():
    assert min(check(4, [(2, 1), (4, 4)], experts=4, top_k=8)) > 0
    assert check_packed("int4-zeros", 32, 16, [(2, 2)]).fetched


def at_length():
    layers, rates = cases.seeded_layers(2, 8, 32, 16, torch.float16), Rates(math.inf, 1e-4, 0)
    unpinned = StreamCache(layers, cases.shard_table(2, 8), 5, rates, [])
    cases.check_steps(unpinned, layers, [(3, 3), (22, 22)], 3)
    assert min(check(8, [(3, 2), (22, 22), (22, 22), (1, 1)], count=3)) > 0
    check(1, [(2, 0), (2, 2)], count=1, activation="swigluoai", biases=True, gain=6, width=24)
    check(8, [(2, 2)], count=1, activation="gelu", weight_on_input=True, biases=True)
    check(3, [(70, 70)], count=1, experts=3, hidden=136, width=72, activation="gelu_tanh")
    for seed in range(8):
        check_decisions(seed)


def packed():
    for turn, name in enumerate(packed_cases.FORMATS):
        activation, biases = (
            [*ACTIVATIONS][turn % len(ACTIVATIONS)],
            torch.float16 if turn % 3 else None,
        )
        options = {"activation": activation, "biases": biases}
        assert check_packed(name, 256, 128, [(2, 2)], **options).fetched
        check_packed(name, 168, 41 + turn % 2 * 7, [(3, 2)], weight_on_input=True, **options)
    check_packed(
        "mxfp4",
        96,
        96,
        [(30, 30), (60, 60), (130, 130)],
        activation="swigluoai",
        biases=torch.float16,
    )


if __name__ == "__main__":
    replace_cuda()
    {"briefly": briefly, "at_length": at_length, "packed": packed}[sys.argv[1]]()
    print("kernels agree")
