"""On the CPU, a NaN reaches nothing that another request may read."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from afdserve.experts.cpu import CpuExperts
from afdserve.experts.cpu.matmul import scratch
from afdserve.experts.reference import ExpertWeights
from afdserve.vllm_plugin.compat.cpu_platform import token_major
from afdserve.vllm_plugin.cpu import linear_attention
from afdserve.vllm_plugin.cpu.attention import PagedMetadataBuilder, PagedSdpa
from afdserve.vllm_plugin.cpu.speculation import verify

HEADS, KV_HEADS, SIZE, BLOCK, BLOCKS = 4, 2, 8, 8, 40
POISONS = pytest.mark.parametrize("poison", [torch.nan, torch.inf])
LAYERS = pytest.mark.parametrize(
    "layer", [{}, {"window": 6}, {"window": 280}, {"cap": 2.0}, {"sinks": torch.ones(HEADS)}]
)


def paged(requests):
    """The metadata of a step whose `requests` are each (cached tokens, new tokens)."""
    slots = [
        i * BLOCKS * BLOCK + at
        for i, (old, new) in enumerate(requests)
        for at in range(old, old + new)
    ]
    common = SimpleNamespace(
        query_start_loc_cpu=torch.tensor([0, *(new for _, new in requests)]).cumsum(0),
        seq_lens=torch.tensor([sum(request) for request in requests]),
        block_table_tensor=torch.arange(len(requests) * BLOCKS).view(-1, BLOCKS),
        slot_mapping=torch.tensor(slots),
        num_actual_tokens=len(slots),
    )
    return PagedMetadataBuilder(SimpleNamespace(block_size=BLOCK), [], None, None).build(0, common)


def attend(requests, stale=0.0, spoil=lambda fresh: None, window=None, cap=None, sinks=None):
    """`stale` fills every slot of the cache that the step has no business with."""
    torch.manual_seed(0)
    tokens = sum(new for _, new in requests)
    cache = torch.randn(len(requests), BLOCKS * BLOCK, KV_HEADS, 2 * SIZE)
    for slots, (old, _) in zip(cache, requests, strict=True):
        slots[old:] = stale
        slots[: max(old + 1 - (window or old + 1), 0)] = stale
    query, fresh = torch.randn(tokens, HEADS, SIZE), torch.randn(tokens, KV_HEADS, 2 * SIZE)
    spoil(fresh)
    attention = PagedSdpa(HEADS, SIZE, 0.3, KV_HEADS, None, window, "auto", cap, sinks=sinks)
    cache = token_major(cache.view(-1, BLOCK, KV_HEADS, 2 * SIZE))
    out = torch.empty_like(query)
    return attention.forward(None, query, *fresh.split(SIZE, -1), cache, paged(requests), out)


@POISONS
@LAYERS
def test_attention_ignores_what_a_block_held_before(poison, layer):
    requests = [(3, 1), (20, 1), (7, 1), (300, 1), (0, 5), (70, 9)]
    assert_close(attend(requests, poison, **layer), attend(requests, **layer))


@POISONS
@LAYERS
@pytest.mark.parametrize("column", [0, SIZE], ids=["key", "value"])
@pytest.mark.parametrize("cached", [0, 11])
def test_a_token_leaves_the_prefix_before_it_fit_for_sharing(poison, layer, column, cached):
    def spoil(fresh):
        fresh[16, 0, column] = poison

    requests = [(cached, 20), (3, 1), (9, 1)]
    got, clean = attend(requests, spoil=spoil, **layer), attend(requests, **layer)
    assert_close(got[:16], clean[:16])
    assert_close(got[20:], clean[20:])
    assert column == 0 or not got[16].isfinite().all()


@POISONS
@pytest.mark.parametrize("spoiled", range(1, 5), ids=["key", "value", "decay", "beta"])
def test_so_does_a_token_in_linear_attention(poison, spoiled):
    torch.manual_seed(0)
    inputs = [*torch.randn(3, 2, 90, SIZE) / 4, -torch.rand(2, 90), torch.rand(2, 90)]
    state = torch.zeros(2, SIZE, SIZE)
    clean = linear_attention.delta_rule(*inputs, state)[0]
    inputs[spoiled][:, 70] = poison
    got = linear_attention.delta_rule(*inputs, state)[0]
    assert_close(got[:, :70], clean[:, :70])
    assert not got[:, 70].isfinite().all()


def test_linear_attention_starts_afresh_in_a_used_slot(monkeypatch):
    def step(stale):
        torch.manual_seed(0)
        histories = torch.full((2, 3, 3 * SIZE), stale)
        layer = SimpleNamespace(
            prefix="linear",
            kv_cache=(histories, torch.full((2, 1, SIZE, SIZE), stale)),
            conv1d=SimpleNamespace(weight=torch.randn(3 * SIZE, 1, 4), bias=None),
            A_log=torch.zeros(1),
            dt_bias=torch.zeros(1),
        )
        own = SimpleNamespace(
            non_spec_query_start_loc=torch.tensor([0, 1, 6]),
            non_spec_state_indices_tensor=torch.tensor([1, 0]),
        )
        context = SimpleNamespace(
            no_compile_layers={"linear": layer},
            attn_metadata={"linear": own, "full": paged([(0, 1), (0, 5)])},
        )
        monkeypatch.setattr(linear_attention, "get_forward_context", lambda: context)
        monkeypatch.setattr(linear_attention, "is_conv_state_dim_first", lambda: False)
        out, mixed = torch.empty(6, 1, SIZE), torch.randn(6, 3 * SIZE)
        linear_attention.gated_delta_net(mixed, *torch.randn(2, 6, 1), out, "linear")
        return out, *layer.kv_cache

    assert_close(step(torch.nan), step(0.0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [2, 21, 400])
def test_experts_keep_a_nan_to_its_row(dtype, tokens):
    torch.manual_seed(0)
    up, down = (torch.randn(4, rows, 32).bfloat16().to(dtype) / 8 for rows in (64, 32))
    experts = CpuExperts(ExpertWeights(up, down))
    hidden, (weights, ids) = torch.randn(tokens, 32).to(dtype), torch.rand(tokens, 6).topk(2)
    clean = experts(hidden, ids - 1, weights)
    scratch.reserve(1)
    scratch._floats.view(torch.int32).fill_(-1)  # NaN, as float32 and as bfloat16.
    hidden[::2] = weights[::2] = torch.nan
    assert_close(experts(hidden, ids - 1, weights)[1::2], clean[1::2])


def test_a_nan_in_one_requests_drafts_does_not_fail_the_step():
    logits = torch.tensor([[torch.nan] * 3, [-torch.inf, 0, -torch.inf]])
    sampling = SimpleNamespace(all_greedy=False, temperature=torch.ones(2), generators={})
    bonus = torch.full((2, 1), 2)
    out = verify(torch.tensor([1, 1]), [1, 1], 1, None, None, logits, bonus, sampling)
    assert out[1].tolist() == [1, 2]
