"""Cutting a step, the halves' turns, and the portable platform's linear attention."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from vllm.forward_context import ForwardContext, get_forward_context, override_forward_context
from vllm.model_executor.layers.fused_moe.router.zero_expert_router import ZeroExpertRouter
from vllm.v1.attention.backend import CommonAttentionMetadata

from afdserve.vllm_plugin.attention.micro_batches import Halves, MicroBatchSwitch, SplittingModel
from afdserve.vllm_plugin.attention.split_metadata import SplitBuilder, choose_cut, reads_ahead
from afdserve.vllm_plugin.cpu.linear_attention import delta_rule
from tests.vllm_plugin.runners import Echo

QUERY_LENS = st.lists(st.integers(1, 9), min_size=1, max_size=5).map(np.array)


@pytest.mark.parametrize(
    ("lens", "cut"),
    [([1], None), ([2], None), ([3], None), ([1, 1], 1), ([1, 1, 1], 1), ([1, 2], 1), ([37], 18)],
)
def test_tiny_batches_are_not_split_or_have_no_empty_half(lens, cut):
    assert choose_cut(np.array(lens), whole_requests=False) == cut


@given(QUERY_LENS, st.booleans())
def test_a_cut_leaves_no_half_empty_and_no_request_a_single_token(lens, whole):
    cut, edges = choose_cut(lens, whole_requests=whole), np.concatenate([[0], lens.cumsum()])
    if cut is None:
        assert len(lens) == 1
    else:
        distance = np.abs(edges - cut).min()
        assert 0 < cut < lens.sum() and (distance == 0 or (distance > 1 and not whole))


@pytest.mark.parametrize(
    ("cut", "lens", "computed", "blocks", "hazard"),
    [
        pytest.param(6, [2, 10], [8, 0], [[1, 2, 9], [1, 2, 3]], True, id="hit-on-second-half"),
        pytest.param(6, [2, 10], [4, 0], [[1, 8, 0], [1, 2, 3]], False, id="hit-on-first-half"),
        pytest.param(6, [10, 2], [0, 8], [[1, 2, 3], [1, 2, 9]], False, id="writer-goes-first"),
        pytest.param(6, [2, 10], [0, 0], [[7, 2, 3], [1, 2, 3]], False, id="stale-table-entry"),
        pytest.param(1, [1, 1], [4, 3], [[1, 2], [1, 0]], True, id="decode-fills-the-block"),
        pytest.param(5, [10], [0], [[1, 2, 3]], False, id="own-blocks"),
    ],
)
def test_a_first_half_that_needs_the_second_halfs_cache(cut, lens, computed, blocks, hazard):
    assert reads_ahead(cut, *map(np.array, (lens, computed, blocks)), block_size=4) == hazard


def visible_context(common):
    """For each token: its request's block, how many tokens it attends to, and its cache slot."""
    starts, tokens = common.query_start_loc.tolist(), []
    assert starts == common.query_start_loc_cpu.tolist() and len(starts) == common.num_reqs + 1
    for request, length in enumerate(common.seq_lens.tolist()):
        block = int(common.block_table_tensor[request, 0])
        for token in range(starts[request], starts[request + 1]):
            behind = starts[request + 1] - 1 - token
            tokens.append((block, length - behind, int(common.slot_mapping[token])))
    return tokens


@given(QUERY_LENS.filter(lambda lens: lens.sum() > 1), st.integers(0, 3), st.data())
def test_each_token_sees_the_same_context_after_any_cut(lens, padding, data):
    padded = torch.tensor([*lens, *[0] * padding], dtype=torch.int32)
    starts = torch.cat([padded.new_zeros(1), padded.cumsum(0, dtype=torch.int32)])
    tokens = int(lens.sum()) + padding
    whole = CommonAttentionMetadata(
        starts, starts.clone(), padded * 3, len(padded), tokens, int(lens.max()), 27,
        torch.arange(len(padded))[:, None], torch.arange(tokens) + 100,
    )  # fmt: skip
    builder = SplitBuilder([Echo(), Echo()], 16, torch.device("cpu"))
    builder.cut = data.draw(st.integers(1, int(lens.sum()) - 1))
    first, second = builder.build(0, whole).metadata
    assert visible_context(first) + visible_context(second) == visible_context(whole)
    assert first.num_actual_tokens + second.num_actual_tokens == tokens
    again = builder.build(0, whole).metadata[1]
    assert again.query_start_loc.data_ptr() == second.query_start_loc.data_ptr()


def half(turns, order, layers, fails=False):
    def run():
        for layer in range(layers):
            order.append((turns.current, layer))
            turns.switch()
        if fails:
            raise KeyError(turns.current)
        return turns.current

    return run


def test_the_halves_alternate_layer_by_layer():
    turns, order = MicroBatchSwitch(), []
    for _ in range(2):
        assert turns.run(half(turns, order, 2), half(turns, order, 2)) == (0, 1)
    assert order == [(0, 0), (1, 0), (0, 1), (1, 1)] * 2


@pytest.mark.parametrize("failing", [0, 1])
def test_a_half_that_fails_does_not_strand_the_other(failing):
    turns, order = MicroBatchSwitch(), []
    halves = [half(turns, order, 1 if i == failing else 3, i == failing) for i in range(2)]
    with pytest.raises(KeyError, match=str(failing)):
        turns.run(*halves)
    assert (1 - failing, 2) in order and turns.current == 0
    turns.switch()


class Overwriting(torch.nn.Module):
    """Leaves state before each exchange and reads it afterwards, as LongCat's router does, and as
    sparse layers do that reuse the first one's choice."""

    def __init__(self, switch):
        super().__init__()
        self.router = ZeroExpertRouter(
            top_k=1, global_num_experts=2, e_score_correction_bias=torch.zeros(3),
            num_logical_experts=2, zero_expert_type="identity",
        )  # fmt: skip
        self.topk_indices_buffer, self.switch = torch.zeros(16), switch

    def forward(self, positions):
        self.topk_indices_buffer[: len(positions)] = positions
        hidden = positions.masked_fill(get_forward_context().is_padding, 0)
        for _ in range(3):
            self.router._zero_expert_output = 2 * hidden
            self.switch.switch()
            hidden = self.router.zero_expert_output + self.topk_indices_buffer[: len(positions)]
        return hidden


@pytest.mark.parametrize("cut", [1, 3, 5])
def test_each_half_finds_the_models_state_as_it_left_it(cut):
    switch, positions = MicroBatchSwitch(), torch.arange(1.0, 7.0)
    model = SplittingModel(Overwriting(switch), switch)
    outputs = []
    for metadata in (None, Halves(cut, (None, None))):
        context = ForwardContext({}, {"layer": metadata}, {}, is_padding=positions > 5)
        with override_forward_context(context):
            outputs.append(model(positions=positions).tolist())
    assert outputs == [[15, 30, 45, 60, 75, 42]] * 2


@pytest.mark.parametrize("tokens", [1, 2, 64, 150])
def test_the_chunked_delta_rule_equals_the_recurrence(tokens):
    torch.manual_seed(tokens)
    q, k = (torch.nn.functional.normalize(torch.randn(2, tokens, 8), dim=-1) for _ in range(2))
    v, state = torch.randn(2, tokens, 4), torch.randn(2, 4, 8)
    log_decay, beta = -3 * torch.rand(2, tokens), torch.rand(2, tokens)
    out, final = delta_rule(q, k, v, log_decay, beta, state)
    for t in range(tokens):
        state = state * log_decay[:, t, None, None].exp()
        error = beta[:, t, None] * (v[:, t] - (state @ k[:, t, :, None])[..., 0])
        state = state + error[:, :, None] * k[:, t, None, :]
        torch.testing.assert_close(out[:, t], (state @ q[:, t, :, None])[..., 0], atol=1e-4, rtol=0)
    torch.testing.assert_close(final, state, atol=1e-4, rtol=0)
