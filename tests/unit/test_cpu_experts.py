import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from afdserve.errors import ConfigError
from afdserve.experts import cpu_matmul
from afdserve.experts.cpu import CpuExperts
from afdserve.experts.reference import ACTIVATIONS, ExpertWeights, reference_experts


def case(tokens, hidden, width, stored, dtype=torch.float32, bias=False, **options):
    draw = torch.Generator().manual_seed(tokens)

    def normal(*shape):
        return (torch.randn(*shape, generator=draw) * shape[-1] ** -0.5).to(stored).to(dtype)

    biases = (normal(5, 2 * width), normal(5, hidden)) if bias else ()
    layer = ExpertWeights(
        normal(5, 2 * width, hidden), normal(5, hidden, width), *biases, **options
    )
    weights, ids = torch.rand(tokens, 7, generator=draw).topk(3)
    return layer, normal(tokens, hidden) * hidden**0.5, ids.int() - 1, weights


def test_the_reference_on_an_example_worked_by_hand():
    layer = ExpertWeights(torch.tensor([[[2.0], [3.0]]]), torch.tensor([[[5.0]]]))
    out = reference_experts(
        layer, torch.ones(1, 1), torch.tensor([[0, 1]]), torch.full((1, 2), 0.5)
    )
    assert out.item() == pytest.approx(0.5 * 5 * 3 * 2 / (1 + torch.e**-2))


def test_the_kernel_builds_here():
    assert cpu_matmul.kernel() is not None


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


def test_weights_are_narrowed_only_when_nothing_is_lost():
    exact = torch.randn(3, 8, 16).bfloat16().float()
    assert cpu_matmul.narrowed(exact).dtype == torch.bfloat16
    exact[2, 7, 15] = 1.0001
    assert cpu_matmul.narrowed(exact).dtype == torch.float32


def test_without_a_compiler_torch_computes_the_same(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cpu_matmul, "kernel", cpu_matmul.kernel.__wrapped__)
    layer, *request = case(3, 48, 16, torch.bfloat16)
    assert cpu_matmul.kernel() is None
    torch.testing.assert_close(CpuExperts(layer)(*request), reference_experts(layer, *request))


def test_an_unknown_activation_is_refused_by_name():
    with pytest.raises(ConfigError, match="swiglustep"):
        case(1, 16, 16, torch.float32, activation="swiglustep")
