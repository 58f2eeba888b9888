import os
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from afdserve.errors import ConfigError
from afdserve.exchange.lane.layout import Rows
from afdserve.exchange.lane.remote import Request
from afdserve.experts.cpu import CpuExperts, matmul
from afdserve.experts.cpu.layer import CompiledLayer
from afdserve.experts.cpu.matmul import Format
from afdserve.experts.reference import ACTIVATIONS, ExpertWeights, reference_experts
from afdserve.ffn.executor import EagerExecutor
from afdserve.placement import entry
from tests.experts.packed_cases import up_heights

pytestmark = pytest.mark.usefixtures("three_threads")


def case(tokens, hidden, width, stored, dtype=torch.float32, bias=False, **options):
    draw, lines = torch.Generator().manual_seed(tokens), sum(up_heights(width, options))

    def normal(*shape):
        return (torch.randn(*shape, generator=draw) * shape[-1] ** -0.5).to(stored).to(dtype)

    biases = (normal(5, lines), normal(5, hidden)) if bias else ()
    layer = ExpertWeights(normal(5, lines, hidden), normal(5, hidden, width), *biases, **options)
    weights, ids = torch.rand(tokens, 7, generator=draw).topk(3)
    return layer, normal(tokens, hidden) * hidden**0.5, ids.int() - 1, weights


def test_the_reference_on_an_example_worked_by_hand():
    layer = ExpertWeights(torch.tensor([[[2.0], [3.0]]]), torch.tensor([[[5.0]]]))
    out = reference_experts(
        layer, torch.ones(1, 1), torch.tensor([[0, 1]]), torch.full((1, 2), 0.5)
    )
    assert out.item() == pytest.approx(0.5 * 5 * 3 * 2 / (1 + torch.e**-2))


@pytest.mark.parametrize(
    ("activation", "projected", "wanted"),
    [
        ("swiglustep", [9.0, -8.0], -49),
        ("swiglustep", [2.0, 3.0], 6 / (1 + torch.e**-2)),
        ("relu2_no_mul", [3.0, -2.0], [9, 0]),
    ],
)
def test_activations_on_examples_worked_by_hand(activation, projected, wanted):
    assert ACTIVATIONS[activation](torch.tensor(projected)).squeeze().tolist() == pytest.approx(
        wanted
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_kernels_activations_keep_float32s_precision_at_any_size(activation):
    up = torch.cat([torch.eye(16)] * len(up_heights(16, {"activation": activation})))
    layer = ExpertWeights(up[None], torch.eye(16)[None], activation=activation)
    sizes = torch.logspace(-6, 6, 32 * 16).view(32, 16)
    request = torch.cat([sizes, -sizes]), torch.zeros(64, 1).int(), torch.ones(64, 1)
    torch.testing.assert_close(
        CpuExperts(layer)(*request), reference_experts(layer, *request), rtol=2e-6, atol=2e-6
    )


def test_the_kernel_builds_here():
    assert matmul.kernel() is not None


@given(
    st.sampled_from([0, 1, 2, 3, 5, 11, 40, 400]),
    st.sampled_from([(48, 16), (64, 80), (20, 6)]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from(sorted(ACTIVATIONS)),
    st.booleans(),
    st.booleans(),
)
def test_float32_matches_the_reference(tokens, sizes, stored, activation, bias, on_input):
    layer, *request = case(
        tokens, *sizes, stored, bias=bias, activation=activation, weight_on_input=on_input
    )
    torch.testing.assert_close(
        CpuExperts(layer)(*request), reference_experts(layer, *request), atol=2e-5, rtol=1e-5
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 300])
def test_half_precision_matches_the_reference(dtype, tokens):
    layer, *request = case(tokens, 64, 32, dtype, dtype)
    got, wanted = CpuExperts(layer)(*request).float(), reference_experts(layer, *request).float()
    assert (got - wanted).norm() < 0.02 * wanted.norm()


@given(
    st.sampled_from([1, 2, 7, 16, 37, 90]),
    st.sampled_from([(32, 32), (288, 96)]),
    st.sampled_from(sorted(ACTIVATIONS)),
    st.booleans(),
    st.booleans(),
)
@settings(max_examples=20)
def test_every_format_matches_the_reference(kernel, tokens, sizes, activation, bias, on_input):
    layer, hidden, ids, weights = case(
        tokens, *sizes, torch.bfloat16, torch.bfloat16, bias,
        activation=activation, weight_on_input=on_input,
    )  # fmt: skip
    hidden *= 4  # Far enough to be clamped.
    compiled = CompiledLayer(layer, kernel)
    wanted = reference_experts(layer, hidden.float(), ids, weights)
    assert compiled.formats == kernel.formats - {Format.FLOATS, Format.INTEGERS}
    for format in compiled.formats:
        error = (compiled(hidden, ids, weights, (format, format)) - wanted).norm(dim=1)
        assert (error <= 0.015 * wanted.norm(dim=1)).all(), format
    exact = compiled(hidden.float(), ids, weights, (Format.WIDENED,) * 2)
    torch.testing.assert_close(exact, wanted, atol=2e-4, rtol=1e-5)
    assert torch.equal(compiled(hidden, ids, weights, (Format.WIDENED,) * 2), exact.bfloat16())


def test_a_row_of_nan_reaches_no_other(kernel):
    layer, hidden, ids, weights = case(20, 64, 32, torch.bfloat16, torch.bfloat16)
    compiled, spoilt = CompiledLayer(layer, kernel), hidden.clone()
    spoilt[0] = torch.nan
    for format in compiled.formats:
        out = compiled(spoilt, ids, weights, (format, format))
        assert out[0].isnan().all()
        assert torch.equal(out[1:], compiled(hidden, ids, weights, (format, format))[1:])


def test_float32_is_never_rounded_to_use_faster_instructions(kernel):
    compiled = CompiledLayer(case(1, 64, 32, torch.bfloat16, torch.bfloat16)[0], kernel)
    chosen = {compiled.format_for(torch.float32, picks) for picks in (3, 150, 15000)}
    assert chosen == {(Format.WIDENED, Format.WIDENED), None}


def test_with_avx2_alone_bfloat16_is_never_left_to_torch(kernel, monkeypatch):
    monkeypatch.setattr(matmul, "cpu_features", lambda: frozenset({"avx2"}))
    compiled = CompiledLayer(case(1, 64, 32, torch.bfloat16, torch.bfloat16)[0], kernel)
    assert compiled.format_for(torch.bfloat16, 15000)


def test_strided_rows_and_wide_ids_give_the_same():
    layer, hidden, ids, weights = case(6, 64, 32, torch.float32)
    strided = [tensor.T.contiguous().T for tensor in (hidden, ids.long(), weights)]
    assert torch.equal(CpuExperts(layer)(*strided), CpuExperts(layer)(hidden, ids, weights))


def test_threads_that_share_a_core_are_not_left_bound():
    layer, *request = case(6, 64, 32, torch.float32)
    experts = CpuExperts(layer)
    experts(*request)
    before = {task.id: os.sched_getaffinity(task.id) for task in psutil.Process().threads()}
    for _ in range(50):
        experts(*request)
    for task in psutil.Process().threads():
        assert os.sched_getaffinity(task.id) == before.get(task.id, os.sched_getaffinity(0))


@pytest.mark.parametrize("first", [0, 2, 100])
def test_in_place_answers_only_its_tokens_and_counts_its_experts(first):
    layer, hidden, ids, weights = case(9, 64, 32, torch.float32)
    ids[0, 0] = -(2**31)
    answer, load = torch.full_like(hidden, 7), torch.ones(5, dtype=torch.int64)
    assert CpuExperts(layer).in_place((hidden, ids, weights, answer), 6, first, load)
    own = ids[:6].long() - first
    torch.testing.assert_close(answer[:6], reference_experts(layer, hidden[:6], own, weights[:6]))
    assert (answer[6:] == 7).all()
    assert load.tolist() == [1 + (own == expert).sum() for expert in range(5)]


def test_in_place_declines_rows_that_the_kernel_cannot_address():
    layer, hidden, ids, weights = case(9, 64, 32, torch.float32)
    experts, answer, load = CpuExperts(layer), torch.zeros_like(hidden), torch.zeros(5).long()
    for rows in [
        (hidden, ids.long(), weights, answer),
        (hidden, ids, weights, answer[:5]),
        (hidden, ids, weights, answer.bfloat16()),
        (hidden.T.contiguous().T, ids, weights, answer),
        (hidden.half(), ids, weights, answer.half()),
    ]:
        assert not experts.in_place(rows, 6, 0, load)
    assert not answer.any() and not load.any()


def test_rows_of_the_wrong_size_are_refused():
    layer, hidden, ids, weights = case(6, 64, 32, torch.float32)
    with pytest.raises(ValueError, match="hidden size of 64"):
        CpuExperts(layer)(hidden[:, :32], ids, weights)


def test_weights_are_narrowed_only_when_nothing_is_lost():
    exact = torch.randn(3, 8, 16).bfloat16().float()
    assert matmul.narrowed(exact).dtype == torch.bfloat16
    exact[2, 7, 15] = 1.0001
    assert matmul.narrowed(exact).dtype == torch.float32


def test_without_a_compiler_torch_computes_the_same(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(matmul, "kernel", matmul.kernel.__wrapped__)
    layer, *request = case(3, 48, 16, torch.bfloat16)
    assert matmul.kernel() is None
    torch.testing.assert_close(CpuExperts(layer)(*request), reference_experts(layer, *request))


def test_an_unknown_activation_is_refused_by_name():
    with pytest.raises(ConfigError, match="swigluoai_uninterleave"):
        case(1, 16, 16, torch.float32, activation="swigluoai_uninterleave")


@pytest.mark.parametrize("requests", [1, 2])
def test_an_executor_answers_and_counts_alike_in_place_and_merged(requests):
    layer, hidden, ids, weights = case(9, 64, 32, torch.float32)
    executor = EagerExecutor([CpuExperts(layer)], range(2, 7), torch.device("cpu"))
    picks = torch.where(ids < 2, entry(0) + ids, entry(1) + ids - 2).int()
    lanes = [Rows(hidden, picks, weights, torch.zeros_like(hidden)) for _ in range(requests)]
    second_shard = SimpleNamespace(context=SimpleNamespace(shard=1))
    batch = [Request(second_shard, 0, 9, rows) for rows in lanes]
    executor.start(batch)
    assert executor.finished() == batch
    for rows in lanes:
        torch.testing.assert_close(rows.answer, reference_experts(layer, hidden, ids - 2, weights))
    assert executor.expert_load() == {str(e): requests * (ids == e).sum() for e in range(2, 7)}
