"""A CPU FFN rank loads the experts of a model whose sparse attention only a GPU can run."""

import os
import subprocess
import sys

import pytest

from afdserve.backends.devices import cpu_environment
from afdserve.vllm_plugin.command_lines import plugin_environment

PROGRAM = """
import pathlib, sys, torch
from safetensors.torch import load_file
from afdserve.config import parse_config
from afdserve.ffn.rank import FfnRank
from afdserve.ports import free_ports
from afdserve.vllm_plugin.ffn.engine import ffn_config, ffn_executor
from tests.sweep.architectures import architectures
from tests.sweep.case import _write

name, folder = sys.argv[1], pathlib.Path(sys.argv[2])
_write(next(x for x in architectures() if x.name == name), folder)
stored = load_file(folder / "model.safetensors")
assert any(".indexer." in key for key in stored)
rank = FfnRank(parse_config({"port": free_ports(1), "resident_experts": 0}), 0)
config = ffn_config([str(folder), "--max-model-len", "256"], 1)
with ffn_executor(config, rank, torch.device("cpu")) as executor:
    for layer, bank in zip(rank.identity.layers, executor.banks, strict=True):
        for expert in executor.experts:
            parts = (f"{layer}.{expert}.{x}_proj.weight" for x in ("gate", "up", "down"))
            gate, up, down = map(stored.get, parts)
            assert torch.equal(bank.weights.up[expert], torch.cat([gate, up]))
            assert torch.equal(bank.weights.down[expert], down)
    print("experts agree", len(executor.banks))
"""


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize("architecture", ["DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"])
def test_its_experts_are_the_checkpoints(architecture, tmp_path):
    env = {**plugin_environment(os.environ), **cpu_environment(beside_accelerators=True)}
    command = [sys.executable, "-c", PROGRAM, architecture, str(tmp_path)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert "experts agree" in result.stdout, result.stderr[-3000:]
