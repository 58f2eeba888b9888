import platform
import subprocess

import pytest
import torch

from afdserve.errors import ConfigError
from afdserve.experts.cpu import CpuExperts, matmul, packed
from afdserve.experts.cpu.layer import CompiledLayer
from afdserve.experts.cpu.matmul import Format
from afdserve.experts.reference import ACTIVATIONS, reference_experts
from tests.experts.packed_cases import FORMATS, pack, seeded_layer, seeded_parts

pytestmark = pytest.mark.usefixtures("three_threads")
TOLERANCE = {Format.FLOATS: 1e-5, Format.INTEGERS: 3e-4, Format.PANELS: 0.015}


def request_for(layer, tokens):
    """Some picks are of no expert here, and the experts have very different numbers of rows."""
    draw = torch.Generator().manual_seed(tokens)
    popularity = torch.rand(tokens, 5, generator=draw) * torch.tensor([1, 9, 0.5, 1, 1])
    weights, ids = popularity.topk(2)
    return torch.randn(tokens, layer.sizes[0], generator=draw) * 4, ids.int() - 1, weights


def errors(got, wanted):
    return (got - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-20)


def all_formats(kernel, name):
    unsuited = {Format.INTEGERS} if "fp8" in name else set()
    return sorted(TOLERANCE.keys() & kernel.formats - unsuited)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("hidden", "width", "tokens"), [(160, 64, 39), (70, 41, 3)])
def test_every_arithmetic_matches_the_reference(kernel, name, hidden, width, tokens):
    turn = list(FORMATS).index(name)
    layer = seeded_layer(
        name, 3, hidden, width, biases=torch.bfloat16 if turn % 3 else None,
        activation=[*ACTIVATIONS][turn % len(ACTIVATIONS)], weight_on_input=turn % 5 == 0,
    )  # fmt: skip
    request, compiled = request_for(layer, tokens), CompiledLayer(layer, kernel)
    wanted = reference_experts(layer, *request)
    for many in all_formats(kernel, name):
        for few in {Format.FLOATS, many}:
            got = compiled(*request, (few, many))
            assert errors(got, wanted).max() < TOLERANCE[many], (few, many)


@pytest.mark.parametrize("name", FORMATS)
def test_each_weight_has_its_value(kernel, name, monkeypatch):
    monkeypatch.setattr(matmul, "kernel", lambda: kernel)
    parts = seeded_parts(0, [40], 144, **FORMATS[name])
    matrices, wanted = pack(1, lambda _: parts), parts[0].dequantise().T
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        got = packed.linear(torch.eye(144, dtype=dtype), matrices)
        torch.testing.assert_close(
            got, wanted.to(dtype), atol=1e-7, rtol=4 * torch.finfo(dtype).eps
        )


@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_reaches_no_other(kernel, spoiler):
    layer = seeded_layer("int4-zeros", 3, 64, 32)
    (hidden, *routing), compiled = request_for(layer, 20), CompiledLayer(layer, kernel)
    hidden[1] = 0
    spoilt = hidden.clone()
    spoilt[0, 5] = spoiler
    for format in all_formats(kernel, "int4"):
        out = compiled(spoilt, *routing, (format, format))
        assert not out[0].isfinite().any() and not out[1].any()
        assert torch.equal(out[1:], compiled(hidden, *routing, (format, format))[1:])


def test_integers_cost_less_than_rounding_the_answer_even_beside_outliers():
    layer = seeded_layer("int4", 3, 256, 128)
    hidden, *routing = request_for(layer, 3)
    hidden[:, ::100] *= 30
    hidden = hidden.half()
    wanted = reference_experts(layer, hidden.float(), *routing)
    rounding = errors(wanted.half(), wanted)
    assert (errors(CpuExperts(layer)(hidden, *routing), wanted) <= 1.5 * rounding).all()


def test_float32_and_exact_activations_are_never_rounded(kernel, monkeypatch):
    layer = seeded_layer("mxfp4", 1, 32, 32)
    assert CompiledLayer(layer, kernel).format_for(torch.float32, 1) == (
        Format.FLOATS,
        Format.FLOATS,
    )
    monkeypatch.setenv(packed.EXACT, "1")
    compiled = CompiledLayer(layer, kernel)
    assert compiled.format_for(torch.float16, 1) == (Format.FLOATS, Format.FLOATS)
    assert Format.INTEGERS not in compiled.format_for(torch.bfloat16, 1)
    monkeypatch.setenv(packed.EXACT, "maybe")
    with pytest.raises(ConfigError, match="Set it to 1 or 0"):
        CompiledLayer(layer, kernel)


def test_the_answer_does_not_depend_on_the_threads_or_on_lying_in_place():
    layer = seeded_layer("nvfp4", 3, 96, 64)
    hidden, ids, weights = request_for(layer, 30)
    experts, hidden = CpuExperts(layer), hidden.bfloat16()
    rows = hidden, ids, weights, torch.zeros_like(hidden)
    assert experts.in_place(rows, 30, 0, torch.zeros(3, dtype=torch.int64))
    torch.set_num_threads(1)
    alone = experts(hidden, ids, weights)
    torch.set_num_threads(3)
    assert torch.equal(alone, rows[3])


def test_without_a_compiler_torch_computes_the_same(monkeypatch):
    layer, parts = seeded_layer("fp8", 3, 32, 32), seeded_parts(0, [5], 32, **FORMATS["int4"])
    request, matrices = request_for(layer, 3), pack(1, lambda _: parts)
    wanted = CpuExperts(layer)(*request), packed.linear(request[0][None], matrices)
    monkeypatch.setattr(matmul, "kernel", lambda: None)
    got = CpuExperts(layer)(*request), packed.linear(request[0][None], matrices)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 targets")
@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        ("haswell", ["vpmaddwd", "vcvtph2ps"]),
        ("skylake-avx512", ["vpmaddwd", "vpermps"]),
        ("cascadelake", ["vpdpwssd"]),
        ("sapphirerapids", ["vpdpwssd", "vcvtne2ps2bf16", "tdpbf16ps"]),
    ],
)
def test_the_kernel_compiles_for_other_cpus(target, instructions):
    command = ["cc", *matmul.FLAGS, f"-march={target}", "-Werror", "-S", "-o-", matmul.SOURCE]
    assembly = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert all(instruction in assembly for instruction in instructions)
