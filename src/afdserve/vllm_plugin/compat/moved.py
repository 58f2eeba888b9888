"""What vLLM moved, renamed or removed between the tested versions, under one name each."""

import importlib
import os
import sys
from importlib.util import find_spec
from typing import Any

from afdserve.vllm_plugin.compat import hook, missing

HAS_RUNNER_V1 = find_spec("vllm.v1.worker.gpu_model_runner") is not None
"""True for 0.26. Its runner V2 has neither micro-batches nor n-gram speculation."""

# Fields of `CommonAttentionMetadata`. A version has some of each.
LENGTH_FIELDS = ("seq_lens", "seq_lens_cpu_upper_bound", "_seq_lens_cpu")
REQUEST_FIELDS = ("block_table_tensor", "is_prefilling", "rswa_prefix_lens", "req_idx")
REQUEST_MAPS = ("mamba_prefill_checkpoints",)
CACHE_FIELDS = (
    "_num_computed_tokens_cpu",
    "_num_computed_tokens_cache",
    "_token_to_req_indices_cache",
)


def choose_runner(args: Any, *, splits_steps: bool) -> None:
    """Call with `EngineArgs`, before vLLM validates them."""
    if HAS_RUNNER_V1:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
        args.disable_cascade_attn |= splits_steps
        return
    os.environ.pop("VLLM_USE_V2_MODEL_RUNNER", None)  # Launch scripts written for 0.26 set it.
    if hook(args, "enable_extensible_kv_cache") is None:
        # It is sized by what is free after warm-up, which on a shared card is not this rank's.
        args.enable_extensible_kv_cache = False


def runner_additions() -> Any:
    return importlib.import_module(f"{__package__}.runner_v{1 if HAS_RUNNER_V1 else 2}").Runner


def serve_parser(parser: Any) -> Any:
    """`parser`, with the flags of `vllm serve`."""
    for package in ("vllm.entrypoints.openai", "vllm.entrypoints.common"):
        if find_spec(package) and find_spec(f"{package}.cli_args"):
            return hook(importlib.import_module(f"{package}.cli_args"), "make_arg_parser")(parser)
    raise missing("vllm.entrypoints.common.cli_args")


def is_api_server() -> bool:
    servers = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.api_server")
    return any(name in sys.modules for name in servers)


def takes_media(model_config: Any) -> bool:
    from vllm.multimodal import MULTIMODAL_REGISTRY

    if hasattr(MULTIMODAL_REGISTRY, "supports_multimodal_inputs"):
        return bool(MULTIMODAL_REGISTRY.supports_multimodal_inputs(model_config))
    return bool(hook(model_config, "supports_multimodal_inputs"))


def has_sparse_attention(model_config: Any) -> bool:
    keys = "index_topk", "sparse_attention_config"
    return any(getattr(model_config.hf_text_config, key, None) for key in keys)


def returns_routed_experts(vllm_config: Any) -> bool:
    owner = getattr(vllm_config, "aux_output_config", vllm_config.model_config)
    return bool(hook(owner, "enable_return_routed_experts"))


def sequence_parallelism(vllm_config: Any) -> str | None:
    """The setting that switches it on, if one does."""
    passes, parallel = vllm_config.compilation_config.pass_config, vllm_config.parallel_config
    switches = {"enable_sp": passes, "fuse_gemm_comms": passes, "enable_hc_sp": parallel}
    return next((name for name, owner in switches.items() if getattr(owner, name, False)), None)


def memory_utilization(cache: Any) -> float:
    return float(getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization))


def request_cache_bytes(worker: Any) -> int:
    """What one request of the longest context takes of this worker's KV cache."""
    layers = hook(worker, "get_kv_cache_spec" if HAS_RUNNER_V1 else "get_kv_cache_layer_configs")()
    return sum(layer.max_memory_usage_bytes(worker.vllm_config) for layer in layers.values())
