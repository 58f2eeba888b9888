"""The FP8 payload as an FFN rank's link packs it in C, against the same in torch."""

import ctypes

import pytest
import torch

from afdserve.exchange.transports.network import compiled_link, fp8
from afdserve.exchange.transports.network.compiled_link import DTYPES, Packing

WIDTHS = [64, 51]
pytestmark = pytest.mark.parametrize("dtype", DTYPES)


def in_c(name, width, dtype, source, target):
    addresses = (ctypes.c_void_p(x.data_ptr()) for x in (source, target))
    function = getattr(compiled_link.library(), name)
    function(ctypes.byref(Packing.of(width, dtype)), *addresses, ctypes.c_int64(len(source)))
    return target


def room(tokens, width):
    return torch.zeros(tokens, fp8.packed_row_bytes(width), dtype=torch.uint8)


def assert_same(ours, reference):
    torch.testing.assert_close(ours, reference, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("width", WIDTHS)
def test_every_16_bit_value_is_packed_alike_among_near_and_far_neighbours(dtype, width):
    draw, kind = torch.Generator().manual_seed(0), getattr(torch, dtype)
    codes = torch.arange(1 << 16).short()
    codes = torch.cat([codes, codes[torch.randperm(len(codes), generator=draw)]])
    values = codes.view(torch.bfloat16 if dtype == "float32" else kind).to(kind)
    normal = torch.randn(1 << 16, generator=draw).to(kind)
    rows = torch.cat([torch.zeros(width, dtype=kind), values, normal])
    rows = rows[: len(rows) // width * width].view(-1, width)
    ours = in_c("pack", width, dtype, rows, room(*rows.shape))
    fp8.PackedRows(reference := room(*rows.shape), *rows.shape).pack(rows)
    assert_same(*(x[:, :width].view(fp8.E4M3).float() for x in (ours, reference)))
    assert_same(*(x.view(torch.float32)[:, -1] for x in (ours, reference)))


@pytest.mark.parametrize("width", WIDTHS)
def test_every_code_is_unpacked_alike_at_every_size_of_scale(dtype, width):
    draw, tokens = torch.Generator().manual_seed(0), 4000
    packed = room(tokens, width).random_(generator=draw)
    exponents = torch.randint(-126, 120, (tokens,), generator=draw)
    scales = packed.view(torch.float32)[:, -1]
    scales[:] = (1 + torch.rand(tokens, generator=draw)) * 2.0**exponents
    scales[:3] = torch.tensor([torch.nan, torch.inf, 1])
    wanted = (packed[:, :width].view(fp8.E4M3).float() * scales[:, None]).to(getattr(torch, dtype))
    assert_same(in_c("unpack", width, dtype, packed, torch.zeros_like(wanted)), wanted)
