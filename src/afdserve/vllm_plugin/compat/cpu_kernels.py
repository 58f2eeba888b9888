"""Points vLLM's CPU code paths that need its compiled kernels at portable ones.

Only the portable platform's worker uses this.
"""

import importlib
import os
from typing import Any

from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

from afdserve.vllm_plugin.compat import cpu_batches, replace
from afdserve.vllm_plugin.compat.cpu_platform import STANDALONE_RUNNER
from afdserve.vllm_plugin.cpu import speculation
from afdserve.vllm_plugin.cpu.linear import prepare_linear
from afdserve.vllm_plugin.cpu.linear_attention import gated_delta_net

if STANDALONE_RUNNER:
    # Set to anything, this lets workers share a NUMA node. At 0 it does nothing else.
    os.environ.setdefault("VLLM_CPU_SIM_MULTI_NUMA", "0")


def install(runner: Any) -> None:
    """Call before the model is loaded."""
    replace(utils, "dispatch_cpu_unquantized_gemm", prepare_linear)
    replace(gdn_attention, "cpu_gdn_attention_core", gated_delta_net)
    if STANDALONE_RUNNER:
        replace(vocab_parallel_embedding, "dispatch_cpu_unquantized_gemm", prepare_linear)
        compiled = importlib.import_module("vllm._cpu_ops")
        for name, function in cpu_batches.OPERATORS.items():
            replace(compiled, name, function)
        return
    rejection_sampler = importlib.import_module("vllm.v1.sample.rejection_sampler")
    replace(rejection_sampler, "rejection_sample", speculation.verify)
    replace(rejection_sampler, "expand_batch_to_tokens", speculation.per_token)
    # The other path compiles C++ during the first request that samples.
    sampler = runner.sampler.topk_topp_sampler
    sampler.forward = sampler.forward_native
