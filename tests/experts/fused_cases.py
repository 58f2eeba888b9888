"""Checks of the fused expert kernels, for a GPU and for Triton's interpreter alike."""

import torch

from afdserve.bench import workload
from afdserve.bench.experts import TOLERANCE
from afdserve.experts.cuda.batch import FAR, FIRST, Batch
from afdserve.experts.cuda.fused import FusedExperts
from afdserve.experts.formats import BlockFp8
from afdserve.experts.reference import ExpertWeights, reference_experts
from afdserve.plan.shape import shape_of

EXPERTS, HELD, TOP_K = 7, range(2, 6), 3


def check(dtype, device, sizes, bound, hidden=256, width=128, rows=None):
    """Requests of `sizes` tokens through one shard, in launches made for `bound` tokens."""
    config = {"hidden_size": hidden, "moe_intermediate_size": width, "num_experts": EXPERTS}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 1}
    shape = shape_of(config | {"num_experts_per_tok": TOP_K})
    whole = workload.seeded_layer(shape, dtype, 0, device)
    part = slice(HELD.start, HELD.stop)
    format = (
        BlockFp8(tuple(x[part] for x in whole.format.scales)) if dtype == "fp8" else whole.format
    )
    layer = ExpertWeights(whole.up[part], whole.down[part], format=format)
    rows = rows or dtype
    batch = Batch(len(HELD), hidden, TOP_K, workload.row_dtype(rows), bound, device)
    fused = FusedExperts(ExpertWeights(layer.up.clone(), layer.down, format=format), EXPERTS)
    load = torch.zeros(EXPERTS + 1, dtype=torch.int64, device=device)
    for routing in ("uniform", "skewed"):  # The second finds the first's buffers and counters.
        requests = []
        for seed, size in enumerate(sizes):
            x, ids, weights = workload.seeded_tokens(shape, size, rows, seed, device, routing)
            ids[1::5], x[1::5] = EXPERTS, torch.nan  # Rows that no held expert needs.
            guarded = torch.full((size + 1, hidden), torch.nan, dtype=x.dtype, device=device)
            requests.append((x, ids, weights, guarded))
            load += ids.flatten().bincount(minlength=EXPERTS + 1)
        batch.table = batch.table_for(requests)
        batch.table[::2, FAR.value], batch.table[:, FIRST.value] = 1, HELD.start
        fused.serve(batch, bound)
        for x, ids, weights, guarded in requests:
            wanted = reference_experts(layer, x.float(), ids - HELD.start, weights)
            errors = (guarded[:-1] - wanted).norm(dim=1)
            assert (errors <= 2 * TOLERANCE[dtype] * wanted.norm(dim=1)).all(), errors
            assert guarded[-1].isnan().all()
    assert batch.load.tolist() == load[part].tolist()
    called = fused(x, ids - HELD.start, weights)
    torch.testing.assert_close(called, guarded[:-1], atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
