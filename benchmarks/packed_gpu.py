"""Resident experts of Qwen3-30B-A3B's shape on a GPU: packed, against vLLM's Triton 4-bit kernel.

All run as CUDA graphs. vLLM gets the int4 weights, and is kept from its CUDA kernel for few tokens.
"""

import argparse
import functools
import importlib
import itertools

import torch
from vllm.model_executor.layers.fused_moe.config import int4_w4a16_moe_quant_config

from afdserve.bench.timing import median_seconds
from afdserve.experts.cuda.card import Card
from afdserve.experts.cuda.slot_experts import SlotExperts
from afdserve.experts.cuda.tiles import Tile
from benchmarks import packed_experts as cases
from tests.experts.packed_cases import FORMATS, by_row

GPU = torch.device("cuda", 0)
CALLS = 16


def ours(layer, tile=None):
    """Expert n is in slot n."""
    experts = SlotExperts(layer, 0, Card.of(GPU))
    entries = torch.arange(cases.EXPERTS, dtype=torch.int32, device=GPU)
    return functools.partial(experts, entries=entries, tiles=tile and (tile, tile))


def vllms(layer):
    module = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    module.should_moe_wna16_use_cuda = lambda *args, **keywords: False
    packings = layer.format.packings
    up, down = (by_row(codes).view(torch.uint8) for codes in (layer.up, layer.down))
    scales = [by_row(packing.scales) for packing in packings]
    config = int4_w4a16_moe_quant_config(*scales, block_shape=[0, packings[0].layout.group])
    return lambda hidden, ids, weights: module.fused_experts(
        hidden, up, down, weights, ids, quant_config=config
    )


def seconds(kernels, requests):
    work = [lambda k=kernel: [k(*request).shape for request in requests] for kernel in kernels]
    return [took / len(requests) for took in median_seconds(work, GPU)]


def best_tile(layer, requests):
    picks = min(max(len(requests[0][0]) * cases.TOP_K // cases.EXPERTS, 16), 128)
    shapes = itertools.product((picks, 2 * picks), (64, 128), (64, 128), (4, 8), (3, 4))
    tiles = [Tile(p, max(p // 2, 16), *rest, keep=p < 128) for p, *rest in shapes]
    return min(zip(seconds([ours(layer, tile) for tile in tiles], requests), tiles, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    formats = ["int4", "int4-zeros", "mxfp4", "nvfp4", "fp8", "bf16"]
    parser.add_argument("--formats", nargs="+", choices=[*FORMATS, "bf16"], default=formats)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64, 256, 512, 1024, 4096])
    parser.add_argument("--search", action="store_true", help="also try other tiles; powers of two")
    args = parser.parse_args()
    int4 = cases.seeded_layer("int4", GPU)
    peer = vllms(int4)
    print("format      tokens       us    GB/s    error  vLLM us  over vLLM  vLLM error")
    for name in args.formats:
        layer = cases.seeded_layer(name, GPU)
        for tokens in args.tokens:
            kernel, requests = ours(layer), cases.seeded_requests(tokens, CALLS, GPU)
            error, its_error = (
                cases.error_of(*x, requests[0]) for x in ((kernel, layer), (peer, int4))
            )
            took, theirs = seconds([kernel, peer], requests)
            rate = cases.read_bytes(layer, requests) / took / 1e9
            line = f"{name:12}{tokens:6} {1e6 * took:8.1f} {rate:7.0f} {error:8.4f}"
            print(f"{line} {1e6 * theirs:8.1f} {theirs / took:10.2f} {its_error:11.4f}", flush=True)
            if args.search:
                took, tile = best_tile(layer, requests)
                print(f"{'':18} {1e6 * took:8.1f} with {tile}", flush=True)


if __name__ == "__main__":
    main()
