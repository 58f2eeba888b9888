import dataclasses

import msgspec
import pytest
import torch

from afdserve.errors import ConfigError
from afdserve.experts.host_copy import Arena, HostCopy
from afdserve.experts.manifest import Manifest
from afdserve.experts.packing import PackedMatrices
from afdserve.experts.quantised import Quantised
from afdserve.experts.reference import ExpertWeights
from tests.experts.packed_cases import FORMATS, pack, seeded_layer, seeded_parts


def bytes_of(*values):
    return torch.tensor([values], dtype=torch.uint8)


@pytest.mark.parametrize(
    ("matrix", "wanted"),
    [
        (Quantised("fp8", bytes_of(0x7E, 0x81), torch.tensor([[2.0]]), (1, 2)), [896, -(2**-8)]),
        (Quantised("int4", bytes_of(0, 15), torch.tensor([[0.5]]), (1, 2)), [-4, 3.5]),
        (Quantised("int4", bytes_of(0, 15), torch.ones(1, 1), (1, 2), bytes_of(3)), [-3, 12]),
        (Quantised("mxfp4", bytes_of(1, 15), bytes_of(125), (1, 32)), [0.125, -1.5]),
        (Quantised("nvfp4", bytes_of(5, 10), bytes_of(0x3C), (1, 16), factor=2), [9, -3]),
    ],
)
def test_values_worked_by_hand(matrix, wanted):
    assert matrix.dequantise().tolist() == [wanted]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("heights", "columns"), [([160, 160], 256), ([20, 20], 150), ([7], 5)])
def test_packing_changes_no_value(name, heights, columns):
    given = [seeded_parts(seed, heights, columns, **FORMATS[name]) for seed in range(2)]
    codes, packing = pack(2, given.__getitem__)
    for index, parts in enumerate(given):
        wanted = torch.cat([part.dequantise() for part in parts])
        assert torch.equal(packing.dequantise(codes[index], index), wanted)


@pytest.mark.parametrize(
    ("name", "bits"), [("fp8", 8), ("int4-zeros", 4.16), ("mxfp4", 4.25), ("nvfp4", 4.5)]
)
def test_a_layer_takes_what_its_checkpoint_does(name, bits):
    size = sum(x.nbytes for x in seeded_layer(name, 1, 512, 256).tensors().values())
    assert 8 * size / (3 * 512 * 256) == pytest.approx(bits, rel=0.01)


def test_groups_that_no_kernel_takes_are_refused():
    with pytest.raises(ConfigError, match="groups of 8"):
        pack(1, lambda _: seeded_parts(0, [4], 32, "int4", (1, 8)))
    gate, up = (seeded_parts(n, [4], 32, "int4", (1, 16), ordered=True)[0] for n in range(2))
    uneven = dataclasses.replace(gate, column_groups=(torch.arange(32) > 3).int())
    for parts in ([gate, up], [uneven]):
        with pytest.raises(ConfigError, match="activation order"):
            pack(1, [parts].__getitem__)


def test_a_host_copy_carries_layers_of_every_format():
    layers = [seeded_layer(name, 2, 64, 48, biases=torch.bfloat16) for name in FORMATS]
    layers.append(ExpertWeights(torch.randn(2, 96, 64), torch.randn(2, 64, 48)))
    copy = HostCopy.taking(list(layers))
    manifest = msgspec.msgpack.decode(msgspec.msgpack.encode(copy.manifest), type=Manifest)
    for stored, layer in zip(HostCopy(manifest, copy.region.fd).layers(), layers, strict=True):
        torch.testing.assert_close(stored.tensors(), layer.tensors(), atol=0, rtol=0)
        assert (stored.format.layouts, stored.sizes) == (layer.format.layouts, (64, 48))


def test_what_was_packed_in_an_arena_is_not_copied():
    arena, part = Arena(1 << 30), seeded_parts(0, [32], 32, **FORMATS["mxfp4"])[0]
    up, down = (PackedMatrices.empty(1, rows, part, arena.allocate) for rows in (64, 32))
    copy = HostCopy.taking([ExpertWeights.packed(up, down, up_bias=torch.ones(1, 64))], arena)
    down.put(0, 0, part)
    (layer,) = copy.layers()
    assert torch.equal(layer.format.dequantise(layer.down[0], 1, 0), part.dequantise())
    assert layer.up_bias.all() and copy.manifest.size < 1 << 20
