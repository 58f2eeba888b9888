"""A toy model with our block-FP8 kernel, for a GPU and for Triton's interpreter alike.

python -m tests.exchange.fp8_rank SETTINGS_JSON   runs its one FFN rank on a GPU
"""

import json
import sys

import torch

from afdserve.config import parse_config
from afdserve.exchange.control.messages import Identity
from afdserve.experts import FP8_BLOCK
from afdserve.experts.cuda.fused import FusedExperts
from afdserve.experts.formats import BlockFp8
from afdserve.experts.reference import ExpertWeights
from afdserve.ffn.rank import FfnRank
from afdserve.ffn.warm_up import ready_executor
from tests import toy

HIDDEN, WIDTH = 3 * FP8_BLOCK, FP8_BLOCK


def identity(dtype):
    return Identity("toy in FP8", dtype, "fp8", HIDDEN, toy.EXPERTS, toy.TOP_K, ("a",))


def bank(device):
    draw, matrices, scales = torch.Generator().manual_seed(0), [], []
    for shape in (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH):
        values = torch.randn(toy.EXPERTS, *shape, generator=draw)
        matrices.append(values.to(torch.float8_e4m3fn).to(device))
        blocks = torch.rand(toy.EXPERTS, *(size // FP8_BLOCK for size in shape), generator=draw)
        scales.append(((1 + blocks) / shape[1] ** 0.5).to(device))
    return FusedExperts(ExpertWeights(*matrices, format=BlockFp8(tuple(scales))), toy.EXPERTS)


def batch(tokens, dtype, device):
    """Its blocks differ widely in size, and one is all zeros."""
    draw = torch.Generator().manual_seed(tokens)
    sizes = 10 ** (-3 * torch.rand(tokens, HIDDEN // FP8_BLOCK, 1, generator=draw))
    sizes[0, 1] = 0
    hidden = torch.randn(tokens, HIDDEN // FP8_BLOCK, FP8_BLOCK, generator=draw) * sizes
    return hidden.flatten(1).to(device, getattr(torch, dtype)), *toy.batch(tokens, 0, device)[1:]


def main():
    server, device = FfnRank(parse_config(json.loads(sys.argv[1])), 0), torch.device("cuda", 0)
    server.identify(model := identity("bfloat16"))
    server.serve(ready_executor([bank(device)], range(toy.EXPERTS), model, device), device)


if __name__ == "__main__":
    main()
