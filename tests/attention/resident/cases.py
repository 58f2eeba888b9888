"""A cache between a plain dispatch and combine, for the CPU, the interpreter and a GPU alike."""

import torch

from afdserve.attention.resident.policy import Policy
from afdserve.attention.resident.state import FIRST_SLOT, CacheState, Rates
from afdserve.experts.reference import ExpertWeights, reference_experts
from tests.experts.packed_cases import up_heights

RATES = Rates(fetch_s=200e-6, send_s=150e-6, pick_s=5e-6)
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def seeded_layers(layers, experts, hidden, width, dtype, *, biases=False, gain=1, **options):
    generator, lines = torch.Generator().manual_seed(0), sum(up_heights(width, options))

    def normal(*shape, gain=1):
        values = torch.randn(experts, *shape, generator=generator)
        return (values * gain * shape[-1] ** -0.5).to(dtype)

    def layer():
        extra = (normal(lines), normal(hidden)) if biases else ()
        return ExpertWeights(
            normal(lines, hidden, gain=gain), normal(hidden, width), *extra, **options
        )

    return [layer() for _ in range(layers)]


def shard_table(layers, experts, device="cpu"):
    """Two shards that take turns, so that no entry but the first equals its expert's number."""
    expert = torch.arange(experts, dtype=torch.int32, device=device)
    return (expert % 2 << 16 | expert // 2).repeat(layers, 1)


def seeded_batch(seed, tokens, real, top_k, layer, dtype):
    """Skewed routing with some repeated and invalid ids. Padding rows are NaN, with valid ids."""
    generator, experts, size = torch.Generator().manual_seed(seed), len(layer.up), layer.sizes[0]
    hidden = torch.randn(tokens, size, generator=generator).to(dtype)
    weights, skew, odd = torch.rand(3, tokens, top_k, generator=generator)
    ids = ((1 - skew**2) * experts).int()
    ids[odd < 0.05], ids[odd > 0.95] = -1, experts + 1000
    hidden[real:] = weights[real:] = torch.nan
    return hidden, ids, weights, torch.tensor([real], dtype=torch.int32)


def dispatch(owners, ids, real_tokens):
    valid = (ids >= 0) & (ids < len(owners))
    valid &= torch.arange(len(ids), device=ids.device)[:, None] < real_tokens
    return torch.where(valid, owners[ids.clamp(0, len(owners) - 1)], -1)


def through(cache, layer, hidden, ids, weights, real_tokens):
    cache.plan(layer, ids, real_tokens)
    picks = dispatch(cache.state.owners[layer], ids, real_tokens)
    return picks, cache.compute(layer, hidden, picks, weights)


def check_answer(layer, batch, picks, partial):
    """The partial sum is that of the resident picks, and every other pick names its shard."""
    (hidden, ids, weights, real_tokens), picks, partial = batch, picks.cpu(), partial.cpu()
    resident, original = picks >= FIRST_SLOT, shard_table(1, len(layer.up))[0]
    assert torch.equal(picks[~resident], dispatch(original, ids, real_tokens)[~resident])
    wanted = reference_experts(layer, hidden.float(), torch.where(resident, ids, -1), weights)
    errors = (partial - wanted).norm(dim=1)
    assert partial.dtype == hidden.dtype
    assert (errors <= TOLERANCE[hidden.dtype] * wanted.norm(dim=1)).all(), errors


def check_table(state):
    """Each slot is named by its holder's entry, and all other entries are the shards'."""
    wanted, holders = shard_table(state.layers, state.experts).view(-1), state.holders.cpu()
    assert len(holders.unique()) == state.slots
    wanted[holders] = FIRST_SLOT + torch.arange(state.slots, dtype=torch.int32)
    assert torch.equal(state.owners.cpu().view(-1), wanted)


def twin_of(state):
    """The reference policy, on a copy of `state` in host memory."""
    twin = CacheState(state.shard_owners.cpu().clone(), state.slots, RATES)
    twin.adapts, twin.most_staged = state.adapts, state.most_staged
    for name, value in vars(state).items():
        if isinstance(value, torch.Tensor):
            getattr(twin, name).copy_(value)
    return twin, Policy(twin)


def check_same(state, twin):
    for name in ("owners", "holders", "scores", "staged", "depth", "totals"):
        assert torch.equal(getattr(state, name).cpu(), getattr(twin, name)), name


def check_steps(cache, layers, steps, top_k, dtype=None):
    """Run `steps` of (tokens, real tokens) through a StreamCache, beside the reference policy."""
    state, device = cache.state, cache.state.owners.device
    (twin, policy), dtype = twin_of(state), dtype or layers[0].up.dtype
    for step, (tokens, real) in enumerate(steps):
        for index, layer in enumerate(layers):
            batch = seeded_batch(step * 100 + index, tokens, real, top_k, layer, dtype)
            torch.cuda.synchronize(device)
            state.arrived[index] //= 1 + step % 2  # As if half of the copies were still under way.
            twin.arrived.copy_(state.arrived)
            check_answer(layer, batch, *through(cache, index, *(x.to(device) for x in batch)))
            policy.plan(index, batch[1], batch[3])
            if state.stages_after(index, tokens * top_k):
                policy.stage(index + 1, torch.empty_like(twin.fetches))
            check_same(state, twin)
        cache.end_step()
    check_table(state)
    assert list(cache.pick_counts()) == twin.totals.tolist()
