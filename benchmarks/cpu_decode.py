"""Decoding on the CPU in float32: `afd serve` at 1A1F against transformers' `generate`."""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from afdserve.bench.server import server

PROMPTS = [
    "The capital of France", "def fibonacci(n):", "Once upon a time", "1 + 1 = 2, 2 + 2",
    "Dear Sir,", "Photosynthesis is", "SELECT name FROM", "Der Hund ist",
]  # fmt: skip
BATCHES = (1, 8)
STEPS, REPEATS = 16, 3


def rates(step_seconds):
    """Decoded tokens a second, over all requests, for each batch size."""
    return [
        batch / statistics.median(step_seconds(PROMPTS[:batch], STEPS) for _ in range(REPEATS))
        for batch in BATCHES
    ]


def transformers_rates(name):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def step_seconds(prompts, steps):
        times = []

        def note_time(tokens, scores):
            times.append(time.perf_counter())
            return scores

        model.generate(
            **tokenizer(prompts, return_tensors="pt", padding=True), do_sample=False,
            min_new_tokens=steps + 2, max_new_tokens=steps + 2, logits_processor=[note_time],
        )  # fmt: skip
        return (times[-1] - times[1]) / steps

    return rates(step_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    model = parser.parse_args().model
    flags = ["--dtype", "float32", "--attention-devices", "cpu", "--ffn-devices", "cpu"]
    with server(model, flags, split=True) as client:
        ours = rates(client.step_seconds)
    print("requests  transformers tok/s  afdserve tok/s  ratio")
    for batch, theirs, rate in zip(BATCHES, transformers_rates(model), ours, strict=True):
        print(f"{batch:8} {theirs:19.1f} {rate:15.1f} {rate / theirs:6.2f}")


if __name__ == "__main__":
    main()
