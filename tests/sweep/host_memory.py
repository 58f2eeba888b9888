"""Starts a CPU FFN rank, as beside a GPU, for each folder with a real model's config.json.

python -m tests.sweep.host_memory FOLDER...

The rank holds a few narrow experts of each layer, with random weights. It builds the model's
attention too, which the CPU may be unable to run.
"""

import os
import re
import shutil
import sys
from pathlib import Path

from afdserve.backends.devices import cpu_environment
from afdserve.config import MAX_FFN_RANKS, parse_config
from afdserve.launch.checkpoint import read_checkpoint
from afdserve.launch.model_config import expert_count
from afdserve.ports import free_ports
from afdserve.vllm_plugin.command_lines import plugin_environment
from tests.sweep.__main__ import ENVIRONMENT
from tests.sweep.forks import Failure, call

FLAGS = ["--load-format", "dummy", "--language-model-only", "--max-model-len", "256"]


def start_rank(folder):
    """Returns how many expert layers it has."""
    import torch

    from afdserve.ffn.rank import FfnRank
    from afdserve.vllm_plugin.ffn.engine import ffn_config, ffn_executor

    shards = min(expert_count(read_checkpoint(folder, FLAGS).config) or 1, MAX_FFN_RANKS)
    rank = FfnRank(parse_config({"port": free_ports(1), "num_ffn_ranks": shards}), 0)
    with ffn_executor(ffn_config([folder, *FLAGS], shards), rank, torch.device("cpu")) as executor:
        return len(executor.banks)


def narrowed(folder, copy):
    """Its JSON files, with every MLP of one block's width."""
    copy.mkdir(parents=True, exist_ok=True)
    for file in folder.glob("*.json"):
        shutil.copyfile(file, copy / file.name)
    config = copy / "config.json"
    config.write_text(re.sub(r'(intermediate_size": *)\d+', r"\g<1>128", config.read_text()))
    return str(copy)


def main():
    os.environ.update(plugin_environment(), **ENVIRONMENT)
    os.environ.update(cpu_environment(beside_accelerators=True))
    from tests.sweep import case

    case.import_what_all_cases_need()
    logs, failed = Path("build/host_memory"), False
    for folder in map(Path, sys.argv[1:]):
        model = narrowed(folder, logs / folder.name)
        try:
            outcome = f"{call(logs / f'{folder.name}.log', start_rank, model)} layers"
        except Failure as failure:
            outcome, failed = str(failure), True
        print(f"{folder.name}: {outcome}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
