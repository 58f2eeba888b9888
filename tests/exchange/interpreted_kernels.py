"""The GPU's lane and executor kernels under Triton's interpreter; test_lane_kernels.py runs this.

It is a process of its own because Triton chooses the interpreter as kernels are defined.
"""

import ctypes

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from afdserve.backends.cpu import CpuBackend
from afdserve.config import ConnectorSettings
from afdserve.exchange.lane import layout, stream
from afdserve.exchange.lane.base import LaneContext, Routed
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.lane.remote import RankContext
from afdserve.exchange.lane.stream import StreamLane
from afdserve.exchange.transports.local.descriptors import describe
from afdserve.exchange.transports.local.ffn_end import MappedLane
from afdserve.ffn import cuda_executor
from afdserve.ffn.cuda_executor import CudaExecutor
from afdserve.placement import NOBODY, Placement
from tests import toy
from tests.exchange import fp8_rank
from tests.experts import fused_cases

HELD = [(4, 0, 2), (1, 3, 5, 6)]


class RecordingBackend(CpuBackend):
    """A stream that notes whether each wait would have ended, and never waits."""

    def __init__(self):
        super().__init__(toy.CPU)
        self.woken = []

    def wait_for_value(self, address, value, size, count):
        for at in range(address, address + size * count, size):
            self.woken.append(ctypes.string_at(at, size) == value.to_bytes(size, "little"))


class InterpretedLane(StreamLane):
    """Each shard has the slot of its own number."""

    def __init__(self, held=HELD, common=(), identity=toy.IDENTITY, fp8_rows=False):
        backend, shards = RecordingBackend(), len(held)
        owners = torch.tensor([Placement(toy.EXPERTS, held).table] * toy.LAYERS, dtype=torch.int32)
        context = LaneContext(identity, backend, 16, shards, owners, None, None)
        memory = LaneMemory.allocate(identity, 16, shards, backend, common, fp8_rows=fp8_rows)
        super().__init__(context, memory)
        self.woken, self.remote = backend.woken, []
        for shard in range(shards):
            self.memory.holds[shard] = self.memory.route[0][shard] = shard
            rank = RankContext(identity, backend, shard, Doorbell(), ConnectorSettings())
            offer, _ = describe([self], shard)
            self.remote.append(MappedLane(rank, 0, self.memory, self.doorbell, offer))

    def send(self, layer, request, rows, split=False):
        self.dispatch(layer, Routed(*request, split), rows)


def executor(held):
    layers = [toy.dense_layer(toy.weights(layer, held)) for layer in range(toy.LAYERS)]
    return CudaExecutor(layers, held, toy.IDENTITY, toy.CPU)


def serve_batch(serving, batch):
    serving.start(batch)
    assert serving.finished() == batch
    for request in batch:
        request.lane.answered(request)


def serve(executors, lanes):
    for shard, serving in enumerate(executors):
        if batch := [x for lane in lanes if (x := lane.remote[shard].take()).tokens]:
            serve_batch(serving, batch)


def answer(lane, tokens):
    out = torch.full((tokens, toy.HIDDEN), torch.nan)
    lane.combine(out)
    return out


def convert_with_torch(values, source, target, rounding):
    """The interpreter's own conversion drops the carry when it rounds up, and has no subnormals."""
    types = {"fp8e4nv": torch.float8_e4m3fn, "fp16": torch.float16, "fp32": torch.float32}
    raw = torch.from_numpy(values.copy()).view(types[source.name])
    return raw.to(types[target.name]).view(torch.uint8).numpy()


def check_fused_experts():
    interpreter._convert_float = convert_with_torch
    fused_cases.check("fp16", toy.CPU, (1, 30, 3), 40, hidden=128, width=64)
    fused_cases.check("fp8", toy.CPU, (1, 4), 8, rows="fp16")


def check_quantised_rows():
    """In one batch, a lane of quantised rows gets the very answers of a lane of exact ones."""
    identity, held = fp8_rank.identity("float16"), [range(toy.EXPERTS)]
    serving = CudaExecutor([fp8_rank.bank(toy.CPU)], *held, identity, toy.CPU)
    lanes = [InterpretedLane(held, (), identity, fp8_rows) for fp8_rows in (True, False)]
    request = fp8_rank.batch(4, identity.dtype, toy.CPU)
    answers = torch.zeros(2, 3, fp8_rank.HIDDEN, dtype=torch.float16)
    for lane in lanes:
        lane.send(0, request, range(1, 4))
    serve([serving], lanes)
    for lane, out in zip(lanes, answers, strict=True):
        lane.combine(out)
    assert serving.takes_fp8_rows and answers[0].equal(answers[1]) and answers.any(2).all()
    assert [x.memory.rows(0, x.context.backend).hidden[0].nbytes for x in lanes] == [400, 768]


def check_skipped_shards(executors, lane):
    """A shard that owns no pick is told so and is not waited for, whatever its slot holds."""
    hidden, ids, weights = toy.batch(3)
    ids[:] = torch.tensor([0, 4, toy.EXPERTS])
    lane.send(0, (hidden, ids, weights), range(3))
    assert [layout.tokens_of(word) for word in lane.memory.request[:2]] == [3, 0]
    serve(executors[:1], [lane])
    torch.testing.assert_close(answer(lane, 3), toy.expected(0, hidden, ids, weights))
    assert lane.woken[-1] and not lane.memory.fault[0]

    # Another tensor-parallel rank's experts are neither sent nor counted.
    sliced = InterpretedLane()
    sliced.context.owners[:, 1:] = NOBODY
    sliced.send(0, (hidden, ids, weights), range(3))
    assert (
        sliced.picks(3).tolist() == [[HELD[0].index(0), NOBODY, NOBODY]] * 3
        and sliced.sent_picks == 3
    )

    # Owners beyond the first 32, in one half of a split step.
    held = [()] * 70
    held[0], held[31], held[32], held[69] = (0, 1, 2), (3, 4), (5,), (6,)
    wide = InterpretedLane(held)
    ids[:] = torch.tensor([3, 5, 6])
    wide.send(2, (hidden, ids, weights), range(3), split=True)
    asked, skip = (layout.next_request(0, 2, tokens, split=True) for tokens in (3, 0))
    assert list(wide.memory.request[:70]) == [
        asked if x in (31, 32, 69) else skip for x in range(70)
    ]


def check_many_shards():
    """Eight shards take one wait, and each common answer is found at its shard's first pick."""
    held = [(), (0, 1), (2,), (), (), (), (3,), (), (), (4, 5), (6,)]
    lane, request = InterpretedLane(held, common=(0, 1, 3, 4, 9, 10)), toy.batch(5)
    lane.send(1, request, range(5))
    lane.memory.matrices(lane.context.backend)[1:] = torch.nan
    picks = lane.picks(5).numpy()
    for shard, own in enumerate(held):
        if len(rows := np.flatnonzero(layout.rows_needing(shard, picks))):
            hidden, ids, weights = (part[rows] for part in request)
            ids[~torch.isin(ids, torch.tensor(own))] = -1
            if shard in lane.memory.common:
                rows = lane.memory.answer_rows(shard, rows, picks[rows])
            lane.remote[shard].take().rows.answer[rows] = toy.expected(1, hidden, ids, weights)
            lane.memory.mark_answered(shard, shard, lane.memory.request[shard])
    torch.testing.assert_close(answer(lane, 5), toy.expected(1, *request))
    assert lane.woken == [True, True] and not lane.memory.fault[0]


def main():
    stream.ROUTING_BLOCK = tl.constexpr(8)  # So that a request takes several.
    stream.system_fence = cuda_executor.system_fence = lambda: None  # It runs no assembly.
    check_fused_experts()
    check_quantised_rows()
    executors = [executor(held) for held in HELD]
    one, other = InterpretedLane(), InterpretedLane()

    # Two lanes of unequal size in one batch; the second sends a slice of its rows.
    first, second = toy.batch(1, 1), toy.batch(9, 2)
    one.send(2, first, range(1))
    other.send(2, second, range(2, 9))
    assert other.memory.request[0] == layout.next_request(0, 2, 7)
    serve(executors, [one, other])
    torch.testing.assert_close(answer(one, 1), toy.expected(2, *first))
    torch.testing.assert_close(answer(other, 7), toy.expected(2, *second)[2:])

    load = torch.cat([first[1], second[1][2:]]).flatten().bincount(minlength=toy.EXPERTS)
    counted = {int(e): n for serving in executors for e, n in serving.expert_load().items()}
    assert counted == dict(enumerate(load.tolist()))

    # Padding is not sent, and comes back as zeros. The table's stale row is ignored.
    for seed in range(2):
        hidden, ids, weights = toy.batch(4, seed)
        wanted = toy.expected(1, hidden[:3], ids[:3], weights[:3])
        hidden[3], ids[3] = torch.nan, 10**6
        one.set_padding(4, 3)
        one.send(1, (hidden, ids, weights), range(4))
        assert layout.tokens_of(one.memory.request[0]) == 3
        assert one.real_rows(Routed(hidden, ids, weights), range(1, 4)).tolist() == [2]
        assert one.picks(4)[3].tolist() == [NOBODY] * toy.TOP_K
        other.memory.wake[0] = 0
        serve(executors, [one])
        torch.testing.assert_close(answer(one, 4), torch.cat([wanted, torch.zeros(1, toy.HIDDEN)]))
        assert other.memory.wake[0] == 0
    assert all(one.woken) and not one.memory.fault[0]
    assert one.sent_picks == (1 + 2 * 3) * toy.TOP_K
    check_skipped_shards(executors, one)
    check_many_shards()

    # A replica's late answer, to a request that the lane has moved on from, wakes nobody.
    one.send(1, toy.batch(6), range(6))
    late = one.remote[0].take()
    one.send(1, toy.batch(6), range(6))
    serve_batch(executors[0], [late])
    assert one.memory.wake[0] == 0

    # Woken with one shard's answer missing, the lane reports a fault.
    one.send(1, toy.batch(6), range(6))
    serve(executors[:1], [one])
    answer(one, 6)
    assert not one.woken[-1] and one.memory.fault[0]
    print("kernels agree")


if __name__ == "__main__":
    main()
