"""Compares the log-probabilities of two servers on fixed prompts.

A trace is one request: `{"tokens": [...], "prompt_length": n, "logprobs": [...]}`, where
`logprobs[i]` maps token ids (as strings) to their log-probability at position `i + 1`, for the
token that stands there and the likeliest few. Prompt positions test prefill, the rest decoding.
"""

import json
import math
import random
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.e2e.checkpoints import VOCABULARY

TOLERANCE = {"float32": 1e-3, "bfloat16": 1.0, "float16": 1.0}
"""The largest difference allowed at any position. README.md beside this file justifies each."""
MEAN_SHARE = 1 / 10
"""The mean over all positions may be this share of the tolerance, which catches a small fault
that is everywhere."""
TOP = 5
NEW_TOKENS = 16
MIN_DECODE_SHARE = 1 / 3
"""Near-ties may end a comparison early, but this much of the decoding must have been compared."""
PROMPT_LENGTHS = (3, 37, 130, 9, 301, 64, 17, 200, 2, 411, 90, 255)
TEXT = (
    "A lighthouse keeper wrote down the weather every hour for thirty years. In winter the ferry "
    "came on Tuesdays with flour, lamp oil and letters, and in summer it brought visitors who "
    "asked how many steps the tower had. There were 137. To find the mean wind speed, add the "
    "readings and divide by their number: def mean(values): return sum(values) / len(values). "
    "Der Leuchtturm steht noch heute, aber niemand wohnt mehr dort."
)


def token_prompts():
    """For seeded checkpoints: enough tokens that every expert is some token's first choice."""
    draw = random.Random(0)
    return [[draw.randrange(3, VOCABULARY) for _ in range(n)] for n in PROMPT_LENGTHS]


def text_prompts():
    """For real checkpoints."""
    words = TEXT.split()
    spans = ((0, 3), (0, 80), (12, 30), (24, 31), (42, 64), (5, 50), (66, 73), (30, 42))
    return [" ".join(words[start:stop]) for start, stop in spans]


def _trace(url, prompt, new_tokens, rank, timeout, fields):
    body = {
        **fields,
        "prompt": prompt,
        "max_tokens": new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": TOP,
        "prompt_logprobs": TOP,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    headers = {"Content-Type": "application/json"}
    if rank is not None:
        headers["X-data-parallel-rank"] = str(rank)
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=timeout) as response:
        (choice,) = json.load(response)["choices"]
    logprobs = [
        {token: entry["logprob"] for token, entry in position.items()}
        for position in choice["prompt_logprobs"][1:]
    ] + [
        {token.removeprefix("token_id:"): value for token, value in position.items()}
        for position in choice["logprobs"]["top_logprobs"]
    ]
    prompt_ids = choice["prompt_token_ids"]
    tokens = prompt_ids + choice["token_ids"]
    return {"tokens": tokens, "prompt_length": len(prompt_ids), "logprobs": logprobs}


def collect(url, prompts, *, engines=1, new_tokens=NEW_TOKENS, timeout=600, **fields):
    """Send all prompts at once, dealt over the server's engines, with more `fields` if given."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        futures = [
            pool.submit(
                _trace,
                url,
                prompt,
                new_tokens,
                i % engines if engines > 1 else None,
                timeout,
                fields,
            )
            for i, prompt in enumerate(prompts)
        ]
        return [future.result() for future in futures]


class Comparison(NamedTuple):
    worst: float
    """The largest difference in a log-probability; infinite if one is not a number."""
    positions: int
    diverged: int
    """Requests whose greedy tokens parted, and were compared only that far."""
    problems: list[str]
    """Empty exactly when the two match."""
    mean: float = math.inf


def _difference(expected, actual):
    """A token that only one side ranks highly must at least be close to the other's cut-off."""
    if not expected or not actual or any(map(math.isnan, [*expected.values(), *actual.values()])):
        return math.inf
    gaps = [abs(expected[token] - actual[token]) for token in expected.keys() & actual.keys()]
    for one, other in ((expected, actual), (actual, expected)):
        cut_off = sorted(other.values(), reverse=True)[:TOP][-1]
        gaps += [one[token] - cut_off for token in one.keys() - other.keys()]
    return max(gaps)


def compare(expected, actual, dtype):
    """Greedy tokens may part only where the log-probabilities, being within tolerance, tie."""
    tolerance = TOLERANCE[dtype]
    if not expected or len(expected) != len(actual):
        return Comparison(math.inf, 0, 0, [f"{len(actual)} answers for {len(expected)} prompts"])
    problems, worst, total, where = [], 0.0, 0.0, ""
    positions = diverged = decoded = decodable = 0
    for index, (want, got) in enumerate(zip(expected, actual, strict=True)):
        length, prompt = len(want["tokens"]), want["prompt_length"]
        sizes = {len(got["tokens"]), len(got["logprobs"]) + 1, len(want["logprobs"]) + 1}
        if sizes != {length} or got["tokens"][:prompt] != want["tokens"][:prompt]:
            problems.append(f"request {index} is incomplete or has another prompt")
            continue
        decodable += length - prompt
        for at in range(1, length):
            gap = _difference(want["logprobs"][at - 1], got["logprobs"][at - 1])
            if gap > worst:
                worst, where = gap, f"request {index}, position {at}"
            total += gap
            positions += 1
            decoded += at >= prompt
            if want["tokens"][at] != got["tokens"][at]:
                diverged += 1
                break
    if worst > tolerance:
        problems.append(f"a log-probability differs by {worst:.4g} at {where}; at most {tolerance}")
    mean, allowed = total / max(positions, 1), MEAN_SHARE * tolerance
    if mean > allowed:
        problems.append(f"log-probabilities differ by {mean:.4g} on average; at most {allowed:.3g}")
    if not decoded or decoded < MIN_DECODE_SHARE * decodable:
        problems.append(f"only {decoded} of {decodable} decoded tokens could be compared")
    return Comparison(worst, positions, diverged, problems, mean)
