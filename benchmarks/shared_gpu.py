"""The decode step with both roles on one GPU, against plain vLLM and the card's context switches.

MODEL needs only a config.json: both servers draw the same seeded weights.
"""

import argparse
import json
import random
import re
import statistics

from transformers import AutoConfig

from benchmarks import signal_round_trip
from benchmarks.serving import server

BATCHES = (1, 16, 64, 128)
PROMPT_TOKENS = 16
ALLOWED_TRIPS = 1.5
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": BATCHES}
FLAGS = [
    "--load-format", "afd_seeded", "--skip-tokenizer-init", "--max-model-len", 512,
    "--max-num-seqs", max(BATCHES), "--kv-cache-memory-bytes", "4G",
    "--compilation-config",
    json.dumps(GRAPHS),
]  # fmt: skip


def steps_ms(client):
    draw, times = random.Random(0), []
    for batch in BATCHES:
        prompts = [
            [draw.randrange(1000, 30000) for _ in range(PROMPT_TOKENS)] for _ in range(batch)
        ]
        times.append(1e3 * statistics.median(client.step_seconds(prompts, 32) for _ in range(3)))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    layers = AutoConfig.from_pretrained(model).get_text_config().num_hidden_layers
    trip_ms = 1e3 * signal_round_trip.measure()
    print(f"bare signal round trip: {1e3 * trip_ms:.0f} µs", flush=True)
    with server(
        model, [*FLAGS, "--attention-devices", 0, "--ffn-devices", 0], split=True
    ) as client:
        split = steps_ms(client)
        print(*re.findall(r"Attention rank \d+ holds .*", "\n".join(client.lines)), flush=True)
    with server(model, FLAGS, split=False) as client:
        plain = steps_ms(client)
    print("batch  plain ms  split ms  limit ms  round trips added a layer")
    for batch, unsplit, ours in zip(BATCHES, plain, split, strict=True):
        limit, trips = (
            unsplit + ALLOWED_TRIPS * layers * trip_ms,
            (ours - unsplit) / layers / trip_ms,
        )
        print(f"{batch:5} {unsplit:9.2f} {ours:9.2f} {limit:9.2f} {trips:9.2f}")


if __name__ == "__main__":
    main()
