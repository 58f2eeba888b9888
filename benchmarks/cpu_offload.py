"""Decoding on a small GPU: all experts computed on the CPU, against vLLM's --cpu-offload-gb.

MODEL needs only a config.json: both servers draw the same seeded weights. The defaults suit
Qwen3-30B-A3B in bfloat16. vLLM offloads experts only, which is faster than its default of whole
layers. The servers start side by side if the host has the memory, and are timed in turn.
"""

import argparse
import contextlib
import json
import os
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pynvml

from afdserve.bench.server import server

GIB = 2**30
BATCHES = (1, 8)
PROMPT_TOKENS = 16
MARGIN = 3
"""Untimed steps, in which the requests of a batch join and leave."""
PROCESSES_GIB = 12
NONE_RESIDENT = ("--resident-experts", 0)
OFFLOADED = ("w13_weight", "w2_weight")
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": BATCHES}
FLAGS = [
    "--load-format", "afd_seeded", "--skip-tokenizer-init", "--max-model-len", 512,
    "--max-num-seqs", max(BATCHES), "--max-num-batched-tokens", 512,
    "--kv-cache-memory-bytes", "400M", "--compilation-config", json.dumps(GRAPHS),
]  # fmt: skip
ENVIRONMENT = {
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # The other one does not offload.
    # vLLM then pins the weights itself, at their size. torch rounds up to a power of two.
    "VLLM_WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY": "1",
}


class GpuMemory(threading.Thread):
    """The most that each process has held on the card, as the driver counts it."""

    def __init__(self):
        super().__init__(daemon=True)
        pynvml.nvmlInit()
        self._card, self._peaks = pynvml.nvmlDeviceGetHandleByIndex(0), {}
        self.total = pynvml.nvmlDeviceGetMemoryInfo(self._card).total
        self.start()

    def run(self):
        while True:
            time.sleep(1)
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._card):
                used = process.usedGpuMemory or 0
                self._peaks[process.pid] = max(used, self._peaks.get(process.pid, 0))

    def peak_gib(self, client):
        """NaN where the driver does not know the server's processes, as in some containers."""
        pids = set(re.findall(r"pid=(\d+)\)", "\n".join(client.lines)))
        return sum(self._peaks.get(int(pid), 0) for pid in pids) / GIB or float("nan")


def step_ms(client, batch, steps):
    """The mean decode step while every request of the batch is running; NaN if they never were.

    `Client.step_seconds` would spend longer on its margins than on these slow steps.
    """
    draw = random.Random(batch)
    prompts = [[draw.randrange(1000, 30000) for _ in range(PROMPT_TOKENS)] for _ in range(batch)]
    with ThreadPoolExecutor(batch) as pool:
        streams = list(pool.map(client.token_times, prompts, [steps + 2 * MARGIN] * batch))
    joined, left = max(times[0] for times in streams), min(times[-1] for times in streams)
    times = [at for at in max(streams) if joined <= at <= left][1:-1]
    return 1e3 * (times[-1] - times[0]) / (len(times) - 1) if times[1:] else float("nan")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--cap-gib", type=float, default=16)
    parser.add_argument("--offload-gib", type=float, default=42.75, help="the least that fits")
    parser.add_argument("--steps", type=int, nargs=len(BATCHES), default=[64, 12])
    args = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    memory = GpuMemory()
    flags = [*FLAGS, "--gpu-memory-utilization", round(args.cap_gib * GIB / memory.total, 4)]
    offload = ["--cpu-offload-gb", args.offload_gib, "--cpu-offload-params", *OFFLOADED]
    sides = {
        "afdserve": [*flags, "--attention-devices", 0, "--ffn-devices", "cpu", *NONE_RESIDENT],
        "vLLM": [*flags, *offload],
    }
    both_gib = 2 * args.offload_gib + args.cap_gib + PROCESSES_GIB
    together = psutil.virtual_memory().available > both_gib * GIB
    steps, peaks = {}, {}
    print("server    " + "".join(f"ms at batch {b}  " for b in BATCHES) + "peak GPU GiB")
    for names in [list(sides)] if together else [[name] for name in sides]:
        with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
            servers = [server(args.model, sides[name], split=name == "afdserve") for name in names]
            starts = [pool.submit(stack.enter_context, each) for each in servers]
            wait(starts)
            for name, started in zip(names, starts, strict=True):
                client = started.result()
                steps[name] = [step_ms(client, *s) for s in zip(BATCHES, args.steps, strict=True)]
                peaks[name] = memory.peak_gib(client)
                figures = "".join(f"{figure:13.1f}  " for figure in steps[name])
                print(f"{name:10}{figures}{peaks[name]:12.2f}", flush=True)
    ratios = [theirs / ours for ours, theirs in zip(*steps.values(), strict=True)]
    print("speed-up  " + "".join(f"{ratio:13.2f}  " for ratio in ratios))
    if any(peak > args.cap_gib for peak in peaks.values()):
        raise SystemExit(f"A server held more than {args.cap_gib:g} GiB. Raise --offload-gib.")


if __name__ == "__main__":
    main()
