"""`NpuExperts` against the reference, on a CPU stand-in for torch_npu."""

import dataclasses
import importlib

import pytest
import torch

from afdserve.errors import ConfigError
from afdserve.experts.reference import ACTIVATIONS, UNGATED, ExpertWeights, reference_experts
from tests import toy


@pytest.fixture
def npu_experts(torch_npu_stand_in):
    return importlib.import_module("afdserve.experts.npu").NpuExperts


def request(held, tokens=9):
    hidden, ids, weights = toy.batch(tokens)
    return hidden, ids.clamp(max=held), weights


@pytest.mark.parametrize("held", [1, 3, toy.EXPERTS])
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_matches_the_reference_whatever_is_held(npu_experts, held, tokens, weight_on_input):
    layer = dataclasses.replace(toy.weights(0, range(held)), weight_on_input=weight_on_input)
    batch = request(held, tokens)
    torch.testing.assert_close(npu_experts(layer)(*batch), reference_experts(layer, *batch))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2), (torch.bfloat16, 6e-2)]
)
def test_activations_biases_and_dtypes(npu_experts, activation, dtype, tolerance):
    plain, draw = toy.weights(0, range(4)), torch.Generator().manual_seed(0)
    if activation == UNGATED:
        plain.up = plain.up.chunk(2, dim=1)[0]
    biases = [torch.randn(part.shape[:2], generator=draw) for part in (plain.up, plain.down)]
    parts = [part.to(dtype) for part in (plain.up, plain.down, *biases)]
    layer = ExpertWeights(*parts, activation=activation)
    hidden, ids, weights = request(4)
    batch = hidden.to(dtype), ids, weights
    torch.testing.assert_close(
        npu_experts(layer)(*batch), reference_experts(layer, *batch), atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("poisoned", range(3))
def test_a_token_of_nan_reaches_no_other_token(npu_experts, poisoned):
    layer = toy.weights(0, range(2))
    hidden, _, weights = toy.batch(4)
    ids = torch.tensor([[0, 2, 2], [0, 1, 2], [1, 2, 2], [2, 2, 2]], dtype=torch.int32)
    clean = [token for token in range(4) if token != poisoned]
    wanted = reference_experts(layer, hidden, ids, weights)[clean]
    hidden[poisoned] = weights[3] = torch.nan
    torch.testing.assert_close(npu_experts(layer)(hidden, ids, weights)[clean], wanted)


def test_a_batch_held_wholly_elsewhere_gives_zeros(npu_experts):
    hidden, ids, weights = toy.batch(3)
    assert not npu_experts(toy.weights(0, range(2)))(hidden, ids.fill_(2), weights).any()


@pytest.mark.parametrize(
    ("width", "dtype", "named"), [(4, torch.float64, "float64"), (32768, torch.float16, "65536")]
)
def test_what_the_operators_lack_is_refused_by_name(npu_experts, width, dtype, named):
    up, down = torch.empty(1, 2 * width, 2, dtype=dtype), torch.empty(1, 2, width, dtype=dtype)
    with pytest.raises(ConfigError, match=named):
        npu_experts(ExpertWeights(up, down))
