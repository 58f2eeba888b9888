"""GSM8K through lm-eval: the child process that scores a server, and the check of its scores.

python -m tests.e2e.accuracy.gsm8k URL MODEL DATA_FOLDER OUTPUT_FOLDER [--limit N]
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

from afdserve.doctor import GSM8K_SHOTS, read_gsm8k

SPLITS = ("train", "test")
NEW_TOKENS = 512
CONCURRENCY = 16
SCORES = "gsm8k.json"
FILTERS = {"strict_match": "strict-match", "flexible_match": "flexible-extract"}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
"""The child's environment: its data is already on this host."""


def write_samples(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(sample)}\n" for sample in samples))


def score_problems(scores, samples, threshold):
    """Why `scores` do not pass the gate; empty if they do."""
    problems = []
    if scores.get("samples") != samples:
        problems.append(f"GSM8K scored {scores.get('samples')} samples instead of {samples}.")
    for name in FILTERS:
        value = scores.get(name)
        if not isinstance(value, int | float) or math.isnan(value) or not 0 <= value <= 1:
            problems.append(f"GSM8K's {name} is {value}, which is not a score.")
        elif name == "strict_match" and value < threshold:
            problems.append(f"GSM8K's strict_match is {value:.4f}, below {threshold}.")
    return problems


def _local_task(data, scratch):
    """lm-eval's own gsm8k task, reading clean copies of the files in `data`."""
    import lm_eval
    import yaml

    task = yaml.safe_load((Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml").read_text())
    files = {split: scratch / f"{split}.jsonl" for split in SPLITS}
    for path in files.values():
        write_samples(path, read_gsm8k(data / path.name))
    task["generation_kwargs"]["max_gen_toks"] = NEW_TOKENS
    return task | {
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {
            "data_files": {split: str(path) for split, path in files.items()},
            "cache_dir": str(scratch),
        },
    }


def evaluate(url, model, data, output, limit, timeout_s):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    with tempfile.TemporaryDirectory(dir=output) as scratch:
        results = simple_evaluate(
            model="local-completions",
            model_args={
                "model": model,
                "base_url": f"{url}/v1/completions",
                "tokenizer_backend": None,
                "num_concurrent": CONCURRENCY,
                "max_retries": 1,  # One attempt: a retry would hide a failed request.
                "timeout": timeout_s,
            },
            tasks=[_local_task(data, Path(scratch))],
            task_manager=TaskManager(include_defaults=False),
            num_fewshot=GSM8K_SHOTS,
            limit=limit,
            bootstrap_iters=0,
            torch_random_seed=None,
        )
    answers = [
        {key: sample[key] for key in ("doc_id", "target", "resps", "filtered_resps", "exact_match")}
        for sample in results["samples"]["gsm8k"]
        if sample["filter"] == FILTERS["strict_match"]
    ]
    write_samples(output / "gsm8k-answers.jsonl", answers)
    metrics = results["results"]["gsm8k"]
    scores = {name: float(metrics[f"exact_match,{kind}"]) for name, kind in FILTERS.items()}
    (output / SCORES).write_text(json.dumps({"samples": len(answers), **scores}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="of the server, without /v1")
    parser.add_argument("model", help="the name under which it is served")
    parser.add_argument("data", type=Path, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("output", type=Path, help=f"a folder for {SCORES} and the answers")
    parser.add_argument("--limit", type=int, help="score only the first samples")
    parser.add_argument("--timeout", type=int, default=3600, help="seconds for one request")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    evaluate(args.url, args.model, args.data, args.output, args.limit, args.timeout)


if __name__ == "__main__":
    main()
