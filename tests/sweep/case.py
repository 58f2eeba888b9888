"""One architecture: a seeded checkpoint, run unsplit and then split over two FFN ranks."""

import contextlib
import gc
import importlib
import json
import time

import torch
from vllm import LLM, ModelRegistry, SamplingParams

from afdserve.config import CPU, parse_config
from afdserve.launch.ffn import run_ffn_rank
from afdserve.monitor.status import read_status
from afdserve.ports import free_ports
from tests.e2e import parity
from tests.e2e.checkpoints import write_checkpoint
from tests.integration.oracle import transformers_traces
from tests.sweep.architectures import tiny_config
from tests.sweep.forks import Failure, Fork, call

SHARDS = 2
NEW_TOKENS = 6
PROMPTS = parity.token_prompts()[:4]
SAMPLING = SamplingParams(
    max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True,
    logprobs=parity.TOP, prompt_logprobs=parity.TOP,
)  # fmt: skip
SHARED_MODULES = (
    "afdserve.ffn.rank",
    "afdserve.vllm_plugin.cpu.worker",
    "afdserve.vllm_plugin.ffn.engine",
    "afdserve.vllm_plugin.attention.worker",
    "transformers.modeling_utils",
    "vllm.model_executor.layers.quantization.fp8",
    "vllm.v1.engine.core",
)


def import_what_all_cases_need():
    for name in SHARED_MODULES:
        importlib.import_module(name)
    torch.compiler.set_stance("force_eager")  # Compiling helpers would outlast the model.
    gc.freeze()  # Or every fork's collections would copy the whole heap.


def _write(architecture, model):
    write_checkpoint(tiny_config(architecture), model)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "architectures": [architecture.name]}))


def import_model(architecture):
    """Given a class and not a name, vLLM need not start an interpreter to inspect it."""
    entry = ModelRegistry.models[architecture.name]
    ModelRegistry.register_model(architecture.name, entry.load_model_cls())


def ffn_rank(architecture, model, settings, rank):
    import_model(architecture)
    flags = ["--dtype", "float32", "--max-model-len", "256", "--language-model-only"]
    run_ffn_rank(parse_config(settings), rank, CPU, None, [str(model), *flags])


def trace(reply):
    return {
        "tokens": [*reply.prompt_token_ids, *reply.outputs[0].token_ids],
        "prompt_length": len(reply.prompt_token_ids),
        "logprobs": [
            {str(token): entry.logprob for token, entry in position.items()}
            for position in [*reply.prompt_logprobs[1:], *reply.outputs[0].logprobs]
        ],
    }


def _traces(architecture, model, additional_config):
    import_model(architecture)
    engine = LLM(
        str(model), dtype="float32", max_model_len=256, max_num_seqs=len(PROMPTS),
        kv_cache_memory_bytes=64 << 20, language_model_only=True,
        additional_config=additional_config,
    )  # fmt: skip
    return list(map(trace, engine.generate([{"prompt_token_ids": p} for p in PROMPTS], SAMPLING)))


def _split(architecture, model, folder):
    """The traces, and the tokens that each FFN rank computed."""
    settings = {"port": free_ports(SHARDS), "num_ffn_ranks": SHARDS}
    with contextlib.ExitStack() as stack:

        def start(name, function, *args):
            fork = Fork(folder / f"{name}.log", function, architecture, model, *args)
            return stack.enter_context(fork)

        ffn = [start(f"ffn{rank}", ffn_rank, settings, rank) for rank in range(SHARDS)]
        traces = start("attention", _traces, {"afd": settings}).result(*ffn)
        time.sleep(0.2)  # A rank counts a batch after it has answered.
        return traces, [rank["tokens"] for rank in read_status(parse_config(settings)).of("ffn")]


def run_case(architecture, folder):
    """A row of the table. Logs and the checkpoint stay in `folder`."""
    model = folder / "model"
    try:
        call(folder / "checkpoint.log", _write, architecture, model)
    except Failure as failure:
        return {"result": "not run", "why": f"No tiny checkpoint. {failure}"}
    try:
        unsplit = call(folder / "unsplit.log", _traces, architecture, model, {})
    except Failure as failure:
        prefix = "" if failure.refusal else "Unsplit vLLM fails on the CPU. "
        return {"result": "not run", "why": f"{prefix}{failure}"}
    try:
        split, tokens = _split(architecture, model, folder)
    except Failure as failure:
        return {"result": "refused" if failure.refusal else "fails", "why": str(failure)}

    comparison = parity.compare(unsplit, split, "float32")
    problems = comparison.problems + ["an FFN rank got no token"] * (min(tokens) == 0)
    row = {"result": "differs" if problems else "matches", "why": "; ".join(problems)}
    row.update(difference=comparison.worst, ffn_tokens=sum(tokens))
    with contextlib.suppress(Failure):
        reference = call(folder / "transformers.log", transformers_traces, model, split)
        row["from_transformers"] = parity.compare(reference, split, "float32").worst
    return row
