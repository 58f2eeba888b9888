"""Compiles what StreamCache launches for each generation of card. It needs no GPU."""

import dataclasses
import re

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from afdserve.attention.resident.cache import empty_slots
from afdserve.attention.resident.fetch import fetch
from afdserve.attention.resident.policy_kernels import KernelPolicy
from afdserve.attention.resident.state import FIRST_SLOT, CacheState
from afdserve.backends.cpu import CpuBackend
from afdserve.experts.cuda.card import Card
from afdserve.experts.cuda.slot_experts import SlotExperts
from afdserve.experts.cuda.tiles import PACKED, WIDE
from afdserve.experts.formats import Packed
from tests.attention.resident import cases
from tests.experts.packed_cases import seeded_layer

pytestmark = pytest.mark.slow
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@pytest.fixture(params=SHARED_KIB)
def card(request, monkeypatch):
    """Launches compile for this card and run nothing. Yields it, and the kernels so far."""
    target, compiled = GPUTarget("cuda", request.param, 32), []
    backend, card = make_backend(target), Card(SHARED_KIB[request.param] * 1024, 100)

    def compile_only(kernel, *args, grid, warmup, **keywords):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, keywords, *bind(*args, **keywords))
        compiled.append(triton.compile(ASTSource(kernel, *source), target, options.__dict__))
        assert compiled[-1].metadata.shared <= card.shared_bytes

    monkeypatch.setattr(JITFunction, "run", compile_only)
    early = dict.fromkeys(("EARLY", "launch_pdl"), request.param == 90)
    monkeypatch.setattr(CpuBackend, "early_launch", early)
    return card, compiled


def test_the_policy_and_the_fetch_compile(card):
    state = CacheState(cases.shard_table(48, 128), 1229, cases.RATES)
    policy = KernelPolicy(state, state.totals.clone())
    for tokens in (1, 512):
        policy.plan(0, torch.zeros(tokens, 8, dtype=torch.int32), state.depth)
    policy.stage(1, state.fetches)
    layer = cases.seeded_layers(1, 1, 2048, 768, torch.bfloat16, biases=True)[0]
    fetch(layer, layer, state.fetches)
    assert len(card[1]) == 4 and "ld.global.v4" in card[1][-1].asm["ptx"]


def products(card, layer, tokens, tiles=None):
    picks = torch.zeros(tokens, 8, dtype=torch.int32)
    dtype = torch.bfloat16 if layer.format.layouts else layer.up.dtype
    hidden = torch.zeros(tokens, layer.sizes[0], dtype=dtype)
    experts = SlotExperts(empty_slots(layer, 1, picks.device), FIRST_SLOT, card)
    experts(hidden, picks, picks.float(), cases.shard_table(1, 128)[0], tiles)


def test_every_tile_fits_the_card(card):
    layer = cases.seeded_layers(1, 1, 2048, 768, torch.bfloat16)[0]
    for tiles in WIDE.values():
        products(card[0], layer, 512, tiles)
    assert all("mma" in k.asm["ptx"] for k in card[1] if k.name == "multiply")


@pytest.mark.parametrize(
    "activation", ["gelu", "gelu_tanh", "swigluoai", "swiglustep", "relu2_no_mul"]
)
def test_other_experts_compile(card, activation):
    options = {"activation": activation, "biases": True, "weight_on_input": True}
    products(card[0], cases.seeded_layers(1, 1, 320, 96, torch.float16, **options)[0], 1)
    assert len(card[1]) == 4


@pytest.mark.parametrize("name", ["fp8", "int4-zeros"])
def test_every_packed_tile_fits_the_card(card, name):
    layer = seeded_layer(name, 1, 2048, 768)
    for tiles in PACKED.values():
        products(card[0], layer, 512, tiles)


@pytest.mark.parametrize("name", ["fp8-channel", "int4-zeros", "int4-ordered", "mxfp4", "nvfp4"])
def test_packed_experts_compile_without_fp8_or_fp4_instructions(card, name):
    gpt_oss = {"activation": "swigluoai", "biases": torch.bfloat16} if name == "mxfp4" else {}
    layer = seeded_layer(name, 1, 480 if gpt_oss else 512, 288 if gpt_oss else 256, **gpt_oss)
    products(card[0], layer, 1)
    fetch(layer, layer, torch.zeros(2, dtype=torch.int32))
    code = [kernel.asm["ptx"] for kernel in card[1] if kernel.name == "multiply"]
    assert len(code) == 2 and all("mma" in x and not re.search("e4m3|e2m1|ue8m0", x) for x in code)


def test_activation_order_leaves_the_second_products_code_as_it_is(card):
    ordered = seeded_layer("int4-ordered", 1, 512, 256)
    packings = [dataclasses.replace(packing, order=None) for packing in ordered.format.packings]
    for layer in (ordered, dataclasses.replace(ordered, format=Packed(tuple(packings)))):
        products(card[0], layer, 512, PACKED[16])
    _, down, _, plain_down = (x.asm["ptx"] for x in card[1] if x.name == "multiply")
    assert down == plain_down and sum(x.name == "reorder_rows" for x in card[1]) == 2
