"""The portable platform's paged attention, against attention written out for one head."""

from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from afdserve.vllm_plugin.compat.cpu_platform import token_major
from afdserve.vllm_plugin.cpu.attention import PagedMetadataBuilder, PagedSdpa

HEADS, KV_HEADS, SIZE, BLOCK, SCALE = 4, 2, 8, 8, 0.3


def written_out(query, context, window, cap, sinks):
    keys, values = context[-(window or len(context)) :].split(SIZE, dim=-1)
    out = []
    for head in range(HEADS):
        scores = keys[:, head // 2] @ query[head] * SCALE
        shares = (cap * torch.tanh(scores / cap) if cap else scores).exp()
        total = shares.sum() + (0 if sinks is None else sinks[head].exp())
        out.append(shares @ values[:, head // 2] / total)
    return torch.stack(out)


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 3, 8, 70, 300]), st.sampled_from([1, 1, 1, 5, 9])),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([None, None, 6, 280]),
    st.sampled_from([(None, False), (None, False), (2.0, False), (None, True)]),
    st.integers(0, 150),
)
def test_any_batch_over_scattered_blocks(requests, window, extras, cut):
    torch.manual_seed(cut)
    cap, sinks = extras[0], torch.randn(HEADS) if extras[1] else None
    free = [*range(cut), *(cut + torch.randperm(160 - cut)).tolist()]
    table = torch.tensor(free).view(4, 40)
    cache = torch.randn(160, BLOCK, KV_HEADS, 2 * SIZE)
    places = [(i, at) for i, (old, new) in enumerate(requests) for at in range(old, old + new)]
    common = SimpleNamespace(
        query_start_loc_cpu=torch.tensor([0, *(new for _, new in requests)]).cumsum(0),
        seq_lens=torch.tensor([sum(request) for request in requests]),
        block_table_tensor=table,
        slot_mapping=torch.tensor([table[i, at // BLOCK] * BLOCK + at % BLOCK for i, at in places]),
        num_actual_tokens=len(places),
    )
    metadata = PagedMetadataBuilder(SimpleNamespace(block_size=BLOCK), [], None, None).build(
        0, common
    )
    query, fresh = (
        torch.randn(len(places), HEADS, SIZE),
        torch.randn(len(places), KV_HEADS, 2 * SIZE),
    )
    attention = PagedSdpa(HEADS, SIZE, SCALE, KV_HEADS, None, window, "auto", cap, sinks=sinks)
    out = torch.full_like(query, torch.nan)
    attention.forward(None, query, *fresh.split(SIZE, dim=-1), token_major(cache), metadata, out)

    for token, (request, at) in enumerate(places):
        context = cache[table[request]].flatten(0, 1)[: at + 1]
        assert context[-1].equal(fresh[token])
        wanted = written_out(query[token], context, window, cap, sinks)
        torch.testing.assert_close(out[token], wanted, atol=1e-5, rtol=1e-4)
