"""Gives a split engine each of vLLM's switches and a value of many other flags, on the CPU.

Each must leave the answers as they are, or be refused in one line. Flags run in groups, and a
group that does not match is halved.
"""

import argparse
import dataclasses
import os
import sys
import tempfile
from pathlib import Path

from afdserve.backends.devices import cpu_environment
from afdserve.errors import ConfigError
from afdserve.ports import free_ports
from afdserve.vllm_plugin.choices import refuse_flags
from afdserve.vllm_plugin.command_lines import plugin_environment
from tests.e2e import parity
from tests.e2e.checkpoints import make_checkpoint
from tests.sweep.__main__ import ENVIRONMENT
from tests.sweep.forks import Failure, Fork, call

GROUP = 12
VALUES = """
    --attention-backend=FLASH_ATTN --block-size=16 --calculate-kv-scales --device-ids=0
    --distributed-executor-backend=external_launcher --gpu-memory-utilization=0.5
    --kv-cache-dtype=fp8 --kv-offloading-size=0.01 --linear-backend=marlin
    --load-format=fastsafetensors --long-prefill-token-threshold=16 --max-num-batched-tokens=32
    --moe-backend=deep_gemm --num-gpu-blocks-override=64 --offload-backend=prefetch
    --optimization-level=0 --performance-mode=throughput --prefix-caching-hash-algo=xxhash
    --quantization=fp8 --quantization-config={"moe":"fp8_per_tensor_static"}
    --safetensors-load-strategy=eager --safetensors-load-strategy=torchao
    --scheduling-policy=priority --cudagraph-capture-sizes=4 --all2all-backend=pplx
    --mamba-backend=flashinfer --dbo-schedule=dispatch-combine-overlap --async-scheduling-depth=3
    --prefill-schedule-interval=2 --pt-load-map-location=cuda
"""
LEFT_OUT = ("--disable-sliding-window", "--kv-sharing-fast-prefill")
"""The first changes the model, and the second gives no log-probabilities for a prompt."""
BASE = "--dtype float32 --max-model-len 256 --max-num-seqs 4 --kv-cache-memory-bytes 64M"


def _parser():
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return EngineArgs.add_cli_args(FlexibleArgumentParser())


def _all_flags():
    """Each switch in the position that is not its default, and those of VALUES that exist."""
    parser, flags = _parser(), []
    for action in parser._actions:
        if action.nargs == 0 and action.dest != "help":
            name = action.dest.replace("_", "-")
            flags.append(f"--no-{name}" if action.default is True else f"--{name}")
    known = parser._option_string_actions
    every = dict.fromkeys([*flags, *VALUES.split()])
    return [flag for flag in every if flag.split("=")[0] in known and flag not in LEFT_OUT]


def _traces(model, flags, additional_config):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.engine.llm_engine import LLMEngine

    from tests.sweep import case

    refuse_flags(flags)
    words = [word for flag in flags for word in flag.split("=", 1)]
    parsed = _parser().parse_args(["--model", str(model), *BASE.split(), *words])
    arguments = EngineArgs.from_cli_args(parsed)
    engine = LLMEngine.from_engine_args(
        dataclasses.replace(arguments, additional_config=additional_config)
    )
    for index, prompt in enumerate(case.PROMPTS):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, case.SAMPLING.clone())
    replies = {}
    while engine.has_unfinished_requests():
        replies.update({reply.request_id: reply for reply in engine.step()})
    return [case.trace(replies[key]) for key in sorted(replies)]


def _outcomes(attempt, flags):
    outcome = attempt(flags)
    if outcome == "matches" or len(flags) == 1:
        yield from ((flag, outcome) for flag in flags)
    else:
        yield from _outcomes(attempt, flags[: len(flags) // 2])
        yield from _outcomes(attempt, flags[len(flags) // 2 :])


def _refusal(flag):
    try:
        refuse_flags([flag])
    except ConfigError as error:
        return str(error)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep.flags", description=__doc__)
    parser.epilog = "Flags that are given, as --NAME or --NAME=VALUE, are tried instead of all."
    _, given = parser.parse_known_args()
    os.environ.update(plugin_environment(), **ENVIRONMENT)
    os.environ.update(cpu_environment(beside_accelerators=False))
    from tests.sweep import case
    from tests.sweep.architectures import architectures

    case.import_what_all_cases_need()
    (architecture,) = (each for each in architectures() if each.name == "Qwen3MoeForCausalLM")
    folder = Path(tempfile.mkdtemp(prefix="afd-flags-"))
    print(f"Logs are in {folder}.", flush=True)
    model = call(folder / "checkpoint.log", make_checkpoint, "qwen3_moe", folder / "model")
    case.import_model(architecture)
    expected = call(folder / "unsplit.log", _traces, model, [], {})
    settings = {"port": free_ports(1)}

    def attempt(flags):
        log = folder / f"{flags[0].split('=')[0].lstrip('-')}.log"
        try:
            traces = call(log, _traces, model, flags, {"afd": settings})
        except Failure as failure:
            return f"{'refused' if failure.refusal else 'FAILS'}. {failure}"
        problems = parity.compare(expected, traces, "float32").problems
        return f"FAILS. {problems[0]}" if problems else "matches"

    flags, failed = [flag for flag in given or _all_flags() if not _refusal(flag)], False
    with Fork(folder / "ffn.log", case.ffn_rank, architecture, model, settings, 0):
        for start in range(0, len(flags), GROUP):
            for flag, outcome in _outcomes(attempt, flags[start : start + GROUP]):
                print(f"{flag}: {outcome}", flush=True)
                failed |= outcome.startswith("FAILS")
    return failed


if __name__ == "__main__":
    sys.exit(main())
