"""The planner's best case for AFD in each place where it might pay, as docs/planning.md has them.

FOLDER holds a folder with a config.json for each of the `MODELS`.
"""

import argparse
import contextlib
import io
import itertools
import json
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from afdserve import cli

MODELS = (
    "Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-235B-A22B-FP8", "Qwen/Qwen3.5-397B-A17B",
    "deepseek-ai/DeepSeek-V3", "deepseek-ai/DeepSeek-V3.2", "deepseek-ai/DeepSeek-V4-Flash",
    "deepseek-ai/DeepSeek-V4-Pro", "MiniMaxAI/MiniMax-M2.5", "moonshotai/Kimi-K2.5",
    "openai/gpt-oss-120b", "stepfun-ai/step3-fp8", "zai-org/GLM-5-FP8",
)  # fmt: skip
CONTEXTS = ("--context 8192", "--context 32768")
SIZES = ("--gpus 8", "--gpus 16", "--gpus 32")
UNLIKE = "--gpu h20 --price 1 --ffn-gpu l40s --ffn-price 0.6 --tpot-ms 100"
PLACES = {
    "One GPU and host memory": ("--gpus 1 --tpot-ms 200", ("--gpu rtx4090", "--gpu h100")),
    "One pool for prefill and decode": ("--phase both --tpot-ms 100", SIZES),
    "Prefill with uneven prompts": ("--phase prefill --spread 1.5", SIZES),
    "Decoding on H100s": ("", SIZES),
    "Unlike cards, for the cost": (UNLIKE, SIZES[1:]),
    "An NVLink rack": ("--gpu gb200", ("--gpus 32", "--gpus 72")),
}
"""The flags that all its cases have, and those of which each case has one."""


def best_layouts(folder, model, flags):
    """AFD's gain and both sides' best layouts, or None unless both can serve the case."""
    with contextlib.redirect_stdout(printed := io.StringIO()):
        cli.main(["plan", str(folder / Path(model).name), *flags.split(), "--json"])
    plan = json.loads(printed.getvalue())
    if not (plan["afd"] and plan["plain"]):
        return None
    afd, plain = plan["afd"][0], plan["plain"][0]
    if afd["cost_per_million"]:
        return plain["cost_per_million"] / afd["cost_per_million"], afd, plain
    return afd["tokens_per_gpu_s"] / plain["tokens_per_gpu_s"], afd, plain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    if absent := [x for x in MODELS if not (folder / Path(x).name / "config.json").exists()]:
        parser.error(f"{folder} lacks {Path(absent[0]).name}/config.json. Get it from {absent[0]}.")
    with ProcessPoolExecutor() as pool:
        for place, (shared, choices) in PLACES.items():
            flags = [f"{x} {y} {shared}".strip() for x in choices for y in CONTEXTS]
            cases = {
                case: pool.submit(best_layouts, folder, *case)
                for case in itertools.product(MODELS, flags)
            }
            found = {case: x for case, future in cases.items() if (x := future.result())}
            best = max(found, key=lambda case: found[case][0])
            gain, *layouts = found[best]
            rates = [f"{x['tokens_per_gpu_s']:.0f}, as {x['name']}" for x in layouts]
            median = statistics.median(x[0] for x in found.values())
            cells = place, f"`{' '.join(best)}`", *rates, f"{gain:.2f}", f"{median:.2f}"
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
