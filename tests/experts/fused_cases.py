"""Checks of the fused expert kernels, for a GPU and for Triton's interpreter alike."""

import torch

from afdserve.backends import backend_of
from afdserve.bench import workload
from afdserve.bench.experts import TOLERANCE
from afdserve.exchange.lane.fp8_rows import quantise_rows
from afdserve.experts import fp8_row_bytes
from afdserve.experts.cuda.batch import FIRST, FLAGS, IS_FAR, IS_QUANTISED, Batch
from afdserve.experts.cuda.fused import FusedExperts
from afdserve.experts.formats import BlockFp8
from afdserve.experts.reference import ExpertWeights, reference_experts
from afdserve.plan.shape import shape_of

EXPERTS, HELD, TOP_K = 7, range(2, 6), 3


def as_fp8_rows(x):
    rows = torch.zeros(len(x), fp8_row_bytes(x.shape[1]), dtype=torch.uint8, device=x.device)
    quantise_rows(x, rows, backend_of(x.device))
    return rows


def check_fp8_rows(fused, batch, requests, bound):
    """The last request, quantised at dispatch, and the others beside it get the same bits."""
    again = [(*parts, torch.full_like(answer, torch.nan)) for *parts, answer in requests]
    again[-1] = (as_fp8_rows(again[-1][0]), *again[-1][1:])
    batch.table = batch.table_for(again)
    batch.table[len(again) - 1, FLAGS.value] = IS_QUANTISED.value
    batch.table[:, FIRST.value] = HELD.start
    fused.serve(batch, bound)
    for before, after in zip(requests, again, strict=True):
        torch.testing.assert_close(after[-1], before[-1], atol=0, rtol=0, equal_nan=True)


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
        batch.table[::2, FLAGS.value], batch.table[:, FIRST.value] = IS_FAR.value, HELD.start
        fused.serve(batch, bound)
        for x, ids, weights, guarded in requests:
            wanted = reference_experts(layer, x.float(), ids - HELD.start, weights)
            needed = ((ids >= HELD.start) & (ids < HELD.stop)).any(dim=1)
            assert guarded[:-1][~needed].isnan().all() and guarded[-1].isnan().all()
            answers = guarded[:-1].where(needed[:, None], 0)
            errors = (answers - wanted).norm(dim=1)
            assert (errors <= 2 * TOLERANCE[dtype] * wanted.norm(dim=1)).all(), errors
    assert batch.load.tolist() == load[part].tolist()
    assert fused.takes_fp8_rows == (dtype == "fp8")
    if fused.takes_fp8_rows:
        check_fp8_rows(fused, batch, requests, bound)
    called = fused(x, ids - HELD.start, weights)
    torch.testing.assert_close(called, answers, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
