"""Which commands are forked, and what their warm process has imported."""

import sys

from afdserve.backends.devices import FORCE_CPU
from afdserve.exchange.transports.network import relay

TORCH_PROGRAMS = ("tests.toy", relay.PROGRAM)
PRELOADS = {
    "torch": ("torch",),
    # Libraries only: the plugin must still be loaded by vLLM, in vLLM's order.
    "vllm": (
        "vllm.entrypoints.cli.benchmark.main",
        "vllm.entrypoints.cli.launch",
        "vllm.entrypoints.cli.openai",
        "vllm.entrypoints.cli.run_batch",
        "vllm.entrypoints.cli.serve",
        "vllm.model_executor.layers.fused_moe",
        "vllm.model_executor.layers.quantization.fp8",
        "vllm.model_executor.model_loader",
        "vllm.v1.engine.core",
        "vllm.v1.worker.cpu_worker",
    ),
}
READ_ON_IMPORT = (
    FORCE_CPU,
    "CUDA_VISIBLE_DEVICES",
    "GOMP_SPINCOUNT",
    "HF_ENDPOINT",
    "HF_HOME",
    "HF_HUB_OFFLINE",
    "OMP_NUM_THREADS",
    "PYTHONPATH",
    "THP_MEM_ALLOC_ENABLE",
    "TRITON_INTERPRET",
    "VLLM_LOGGING_LEVEL",
    "VLLM_PLUGINS",
)
"""A fork cannot change these, so each set of their values has a warm process of its own."""


def preload_for(command, env):
    """A key of PRELOADS, or None if `command` needs a new interpreter."""
    if command[:2] not in ([sys.executable, "-m"], [sys.executable, "-c"]):
        return None
    if env.get(FORCE_CPU) == "1" and "VLLM_PLUGINS" in env:
        return "vllm"
    return "torch" if command[2] in TORCH_PROGRAMS else None
