"""What `network_fp8` does to a model's log-probabilities, beside what bfloat16 does to them."""

import argparse
import json
import math
import statistics

from afdserve.bench.server import server
from afdserve.config import DEFAULT_HOST
from tests.e2e import parity

VARIANTS = {
    "float32": ("float32", False),
    "float32, FP8 payload": ("float32", True),
    "bfloat16": ("bfloat16", False),
}


def score(model, flags, dtype, fp8):
    """For each position of the prompts, its token's log-probability and the likeliest token."""
    settings = {"afd": {"connector": "network", "connector_extra_config": {"network_fp8": fp8}}}
    flags = [*flags, "--dtype", dtype, "--additional-config", json.dumps(settings)]
    with server(model, flags, split=True) as client:
        traces = parity.collect(
            f"http://{DEFAULT_HOST}:{client.port}", parity.text_prompts(), new_tokens=1
        )
        assert any("FP8 payload" in line for line in client.lines) == fp8
    return [
        (logprobs[str(token)], max(logprobs, key=logprobs.get))
        for trace in traces
        for token, logprobs in zip(trace["tokens"][1:-1], trace["logprobs"][:-1], strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `afd serve`.")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    args, flags = parser.parse_known_args()
    print(f"{'':22} positions  perplexity  mean difference  largest  same first choice")
    exact = None
    for name, variant in VARIANTS.items():
        scores = score(args.model, flags, *variant)
        exact = exact or scores
        pairs = list(zip(exact, scores, strict=True))
        gaps = [abs(wanted[0] - got[0]) for wanted, got in pairs]
        same = statistics.mean(wanted[1] == got[1] for wanted, got in pairs)
        perplexity = math.exp(-statistics.mean(logprob for logprob, _ in scores))
        print(
            f"{name:22} {len(pairs):9} {perplexity:11.2f} {statistics.mean(gaps):16.3f} "
            f"{max(gaps):8.3f} {same:18.1%}"
        )


if __name__ == "__main__":
    main()
