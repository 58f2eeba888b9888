"""Fetches from the hub at `HF_ENDPOINT`, as a child process and before any server starts.

python -m tests.e2e.downloads model NAME
python -m tests.e2e.downloads gsm8k FOLDER
"""

import argparse
from pathlib import Path

from afdserve.doctor import GSM8K
from tests.e2e.accuracy.gsm8k import SPLITS, write_samples

MODEL_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]


def fetch_model(name):
    from huggingface_hub import snapshot_download

    snapshot_download(name, allow_patterns=MODEL_FILES)


def fetch_gsm8k(folder):
    from datasets import load_dataset

    data = load_dataset(GSM8K, "main")
    for split in SPLITS:
        write_samples(Path(folder, f"{split}.jsonl"), data[split])


if __name__ == "__main__":
    fetchers = {"model": fetch_model, "gsm8k": fetch_gsm8k}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=fetchers)
    parser.add_argument("target")
    args = parser.parse_args()
    fetchers[args.kind](args.target)
