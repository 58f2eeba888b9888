"""The GPU's lane and executor kernels under Triton's interpreter; test_lane_kernels.py runs this.

It is a process of its own because Triton chooses the interpreter as kernels are defined.
"""

import ctypes

import torch
from triton.runtime import interpreter

from afdserve.exchange.lane import layout as mailbox
from afdserve.exchange.lane.layout import Mailbox
from afdserve.exchange.lane.remote import Request, Signal
from afdserve.exchange.lane.stream import CudaLane
from afdserve.ffn.cuda_executor import CudaExecutor
from afdserve.placement import shard_experts
from tests import toy
from tests.unit import fused_cases

SHARDS = 2


class InterpretedLane(CudaLane):
    def __init__(self):
        super().__init__(Mailbox.allocate(toy.IDENTITY, 16, SHARDS, toy.CPU), SHARDS, toy.CPU)
        self.woken = []
        for shard in range(SHARDS):
            self.box.holds[shard] = shard

    def _hold_stream(self, address, value):
        self.woken.append(ctypes.c_int32.from_address(address).value == value)

    def request(self, shard):
        word, control = self.box.request[0], self.box.control.data.data_ptr()
        layer = mailbox.layer_of(word)
        stamp_at, wake_at = mailbox.STAMP_AT + 8 * shard, mailbox.WAKE_AT + 4 * shard
        rows, signal = self.box.rows(shard, toy.CPU), Signal(control + stamp_at, control + wake_at)
        return Request(None, layer, mailbox.tokens_of(word), rows, signal, word)


def executor(shard):
    held = shard_experts(shard, SHARDS, toy.EXPERTS)
    layers = [toy.dense_layer(toy.weights(layer, held)) for layer in range(toy.LAYERS)]
    return CudaExecutor(layers, held, toy.IDENTITY, toy.CPU)


def serve(executors, lanes):
    for shard, serving in enumerate(executors):
        batch = [lane.request(shard) for lane in lanes]
        serving.start(batch)
        assert serving.finished() == batch


def answer(lane, tokens):
    out = torch.full((tokens, toy.HIDDEN), torch.nan)
    lane.wait(out)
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


def main():
    check_fused_experts()
    executors = [executor(shard) for shard in range(SHARDS)]
    one, other = InterpretedLane(), InterpretedLane()

    # Two lanes of unequal size in one batch; the second sends a slice of its rows.
    first, second = toy.batch(1, 1), toy.batch(9, 2)
    one.post(2, *first, range(1))
    other.post(2, *second, range(2, 9))
    assert one.box.request[0] == mailbox.next_request(0, 2, 1)
    serve(executors, [one, other])
    torch.testing.assert_close(answer(one, 1), toy.expected(2, *first))
    torch.testing.assert_close(answer(other, 7), toy.expected(2, *second)[2:])

    load = torch.cat([first[1], second[1][2:]]).flatten().bincount(minlength=toy.EXPERTS)
    assert [n for e in executors for n in e.expert_load().values()] == load.tolist()

    # Padding is not sent, and comes back as zeros. The table's stale row is ignored.
    for seed in range(2):
        hidden, ids, weights = toy.batch(4, seed)
        wanted = toy.expected(1, hidden[:3], ids[:3], weights[:3])
        hidden[3], ids[3] = torch.nan, 10**6
        one.set_padding(4, 3)
        one.post(1, hidden, ids, weights, range(4))
        assert mailbox.tokens_of(one.box.request[0]) == 3
        other.box.wake[0] = 0
        serve(executors, [one])
        torch.testing.assert_close(answer(one, 4), torch.cat([wanted, torch.zeros(1, toy.HIDDEN)]))
        assert other.box.wake[0] == 0
    assert all(one.woken) and not one.box.fault[0]

    # A replica's late answer, to a request that the lane has moved on from, wakes nobody.
    one.post(1, *toy.batch(2), range(2))
    late = one.request(0)
    one.post(1, *toy.batch(2), range(2))
    executors[0].start([late])
    assert executors[0].finished() == [late] and one.box.wake[0] == 0

    # Woken with one shard's answer missing, the lane reports a fault.
    one.post(1, *toy.batch(2), range(2))
    serve(executors[:1], [one])
    answer(one, 2)
    assert one.woken[-2:] == [True, False] and one.box.fault[0]
    print("kernels agree")


if __name__ == "__main__":
    main()
