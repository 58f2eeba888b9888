"""Points vLLM's CPU code paths that need its compiled kernels at portable ones.

Only the portable platform's worker uses this.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

from afdserve.vllm_plugin.compat import cpu_batches, hook, replace, wrap
from afdserve.vllm_plugin.compat.cpu_platform import STANDALONE_RUNNER
from afdserve.vllm_plugin.cpu import speculation
from afdserve.vllm_plugin.cpu.linear import prepare_linear
from afdserve.vllm_plugin.cpu.linear_attention import gated_delta_net

if STANDALONE_RUNNER:
    # Set to anything, this lets workers share a NUMA node. At 0 it does nothing else.
    os.environ.setdefault("VLLM_CPU_SIM_MULTI_NUMA", "0")


def _keep_routing_bias(
    original: Callable[..., None], router: Any, *args: Any, **kwargs: Any
) -> None:
    """vLLM's CPU router ignores the bias of a softmax without groups, and applies it with one."""
    original(router, *args, **kwargs)
    biased_softmax = router.scoring_func == "softmax" and router.e_score_correction_bias is not None
    if biased_softmax and not router.use_grouped_topk and router.custom_routing_function is None:
        router.use_grouped_topk, router.num_expert_group, router.topk_group = True, 1, 1


def _prepare_loaded(layer: Any, remove_weight: bool) -> None:
    if not layer.weight.is_meta:  # As the head stays in a model converted for pooling.
        prepare_linear(layer, remove_weight)


def save_no_inner_states(layer: Any) -> None:
    """From 0.36, vLLM expects a bfloat16 kernel to leave states from inside a prefill for the
    prefix cache. Ours leaves the last, so the scheduler must end a chunk where it wants one."""
    layer.get_cache_checkpoint_alignment = lambda: None


def install(runner: Any) -> None:
    """Call before the model is loaded."""
    replace(utils, "dispatch_cpu_unquantized_gemm", _prepare_loaded)
    replace(gdn_attention, "cpu_gdn_attention_core", gated_delta_net)
    if STANDALONE_RUNNER:
        replace(vocab_parallel_embedding, "dispatch_cpu_unquantized_gemm", _prepare_loaded)
        compiled = importlib.import_module("vllm._cpu_ops")
        for name, function in cpu_batches.OPERATORS.items():
            replace(compiled, name, function)
        routers = importlib.import_module("vllm.model_executor.layers.fused_moe.router.cpu_router")
        wrap(hook(routers, "CPURouter"), "__init__", _keep_routing_bias)
        masks = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
        plain = functools.partial(hook(masks, "apply_top_k_top_p_pytorch"), allow_cpu_sync=True)
        replace(masks, "apply_top_k_top_p_cpu", plain)
        return
    rejection_sampler = importlib.import_module("vllm.v1.sample.rejection_sampler")
    replace(rejection_sampler, "rejection_sample", speculation.verify)
    replace(rejection_sampler, "expand_batch_to_tokens", speculation.per_token)
    # The other path compiles C++ during the first request that samples.
    sampler = runner.sampler.topk_topp_sampler
    sampler.forward = sampler.forward_native
