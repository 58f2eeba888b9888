"""Device time of the exchange's kernels for one layer, with both sides in one process."""

import torch
from torch.profiler import ProfilerActivity, profile

from afdserve.exchange import mailbox
from afdserve.exchange.cuda_lane import CudaLane
from afdserve.exchange.inbox import Request, Signal
from afdserve.exchange.messages import Identity
from afdserve.ffn.cuda_executor import CudaExecutor

IDENTITY = Identity("none", "bfloat16", None, 2048, 128, 8, ("layer",))
STAGES = {
    "post": ("_copy_rows", "_publish"),
    "combine": ("_choose_slots", "_combine"),
    "table": ("_fetch",),
    "gather": ("_gather_routing", "_gather_rows"),
    "answer": ("_scatter", "_announce"),
}


def kernel_times(lane, executor, tokens, device):
    box, control = lane.box, lane.box.control.on(device).data_ptr()
    hidden = torch.randn(tokens, IDENTITY.hidden_size, device=device).bfloat16()
    weights, ids = torch.rand(tokens, IDENTITY.experts, device=device).topk(IDENTITY.top_k)
    ids, out = ids.int(), torch.empty_like(hidden)

    def exchange():
        lane.post(0, hidden, ids, weights, range(tokens))
        torch.cuda.synchronize()
        signal = Signal(control + mailbox.STAMP_AT, box.request[0], control + mailbox.WAKE_AT, 1)
        executor.start([Request(None, 0, tokens, box.rows(0, device), signal)])
        torch.cuda.synchronize()
        executor.finished()
        lane.wait(out)
        torch.cuda.synchronize()

    exchange()
    assert out.equal(hidden) and not box.fault[0]
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(10):
            exchange()
    return {event.key: event.device_time for event in trace.key_averages()}


def main():
    device = torch.device("cuda", 0)
    lane = CudaLane(mailbox.Mailbox.allocate(IDENTITY, 4096, 1, device), 1, device)
    lane.box.holds[0] = 0
    echo = [lambda hidden, ids, weights: hidden]
    executor = CudaExecutor(echo, range(IDENTITY.experts), IDENTITY, device)
    executor.warm_up()
    executor.capture()
    print("tokens", *(f"{stage:>8}" for stage in STAGES), " (µs)")
    for tokens in (1, 128, 2048):
        times = kernel_times(lane, executor, tokens, device)
        print(f"{tokens:6}", *(f"{sum(map(times.get, names)):8.1f}" for names in STAGES.values()))


if __name__ == "__main__":
    main()
