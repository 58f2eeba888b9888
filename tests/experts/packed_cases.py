"""Seeded layers in every packed format, for the tests of all kernels and for benchmarks."""

import dataclasses

import torch

from afdserve.experts.packing import PackedMatrices
from afdserve.experts.quantised import Quantised
from afdserve.experts.reference import UNGATED, ExpertWeights

WHOLE = 1 << 20
FORMATS = {
    "fp8": {"kind": "fp8", "block": (128, 128)},
    "fp8-channel": {"kind": "fp8", "block": (1, WHOLE)},
    "fp8-tensor": {"kind": "fp8", "block": (WHOLE, WHOLE)},
    "int4": {"kind": "int4", "block": (1, 128), "dtype": torch.bfloat16},
    "int4-32": {"kind": "int4", "block": (1, 32), "dtype": torch.bfloat16},
    "int4-zeros": {"kind": "int4", "block": (1, 128), "dtype": torch.float16, "zeros": True},
    "int4-ordered": {"kind": "int4", "block": (1, 48), "zeros": True, "ordered": True},
    "int4-channel": {"kind": "int4", "block": (1, WHOLE), "dtype": torch.float16},
    "mxfp4": {"kind": "mxfp4", "block": (1, 32)},
    "nvfp4": {"kind": "nvfp4", "block": (1, 16)},
}


def seeded_parts(
    seed, heights, columns, kind, block, dtype=torch.float32, zeros=False, ordered=False
):
    """Every finite code occurs, and a row's length is near 1."""
    draw = torch.Generator().manual_seed(seed)

    def integers(stop, *shape):
        return torch.randint(stop, shape, generator=draw, dtype=torch.uint8)

    def part(rows):
        blocks = -(-rows // block[0]), -(-columns // block[1])
        codes = integers(256 if kind == "fp8" else 16, rows, columns)
        size = columns**-0.5 / {"fp8": 100, "int4": 6}.get(kind, 3)
        scales = 2 ** (torch.rand(blocks, generator=draw) * 2 - 1)
        made = Quantised(kind, codes, (scales * size).to(dtype), block, column_groups=groups)
        if kind == "fp8":
            codes[codes & 127 == 127] = 0
        if kind == "mxfp4":
            return dataclasses.replace(made, scales=(made.scales.log2() + 127.5).byte())
        if kind == "nvfp4":
            bits = scales.to(torch.float8_e4m3fn).view(torch.uint8)
            return dataclasses.replace(made, scales=bits, factor=size * scales[0, 0].item())
        return dataclasses.replace(made, zeros=integers(17, *blocks) if zeros else None)

    groups = torch.randperm(columns, generator=draw) // block[1] if ordered else None
    return [part(rows) for rows in heights]


def pack(count, read):
    """`read` gives each matrix's parts, which are of one height."""
    parts = read(0)
    height = len(parts[0].codes)
    matrices = PackedMatrices.empty(count, len(parts) * height, parts[0])
    for index in range(count):
        for place, part in reversed(list(enumerate(read(index)))):
            matrices.put(index, place * height, part)
    return matrices


def up_heights(width, options):
    return [width] if options.get("activation") == UNGATED else [width, width]


def seeded_layer(name, experts, hidden, width, *, seed=0, biases=None, **options):
    """`biases` is their dtype."""

    def matrices(first, heights, columns):
        return pack(experts, lambda n: seeded_parts(first + n, heights, columns, **FORMATS[name]))

    heights = up_heights(width, options)
    if biases:
        draw = torch.Generator().manual_seed(seed)
        for key, size in (("up_bias", sum(heights)), ("down_bias", hidden)):
            options[key] = (torch.randn(experts, size, generator=draw) / 4).to(biases)
    up = matrices(2 * seed * experts, heights, hidden)
    return ExpertWeights.packed(up, matrices((2 * seed + 1) * experts, [hidden], width), **options)


def by_row(strips):
    """Packed codes or scales as checkpoints and other kernels have them, [experts, rows, ...]."""
    return strips.transpose(2, 3).flatten(1, 2).contiguous()
