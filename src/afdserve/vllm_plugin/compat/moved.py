"""What vLLM moved, renamed or removed between the tested versions, under one name each."""

import importlib
import os
import sys
from importlib.util import find_spec
from typing import Any

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.choices.combinations import SPARSE_KEYS, Traits
from afdserve.vllm_plugin.choices.fields import chosen
from afdserve.vllm_plugin.choices.refused import SEQUENCE_PARALLELISM
from afdserve.vllm_plugin.compat import has_runner_v1, hook, missing

HAS_RUNNER_V1 = has_runner_v1()
"""That version's runner V2 has neither micro-batches nor n-gram speculation."""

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
    return any(getattr(model_config.hf_text_config, key, None) for key in SPARSE_KEYS)


def traits(model: Any) -> Traits:
    has_window = model.get_sliding_window() is not None
    return Traits(
        model.is_hybrid, has_window, model.is_encoder_decoder, has_sparse_attention(model)
    )


def returns_routed_experts(vllm_config: Any) -> bool:
    owner = getattr(vllm_config, "aux_output_config", vllm_config.model_config)
    return bool(hook(owner, "enable_return_routed_experts"))


def check_routed_experts(vllm_config: Any) -> None:
    """0.26 files them by the blocks of a layer with full attention, and fails if there is none."""
    only_windows = vllm_config.cache_config.sliding_window and not vllm_config.model_config.use_mla
    if HAS_RUNNER_V1 and only_windows and returns_routed_experts(vllm_config):
        raise ConfigError(
            "--enable-return-routed-experts needs a layer with full attention, and all of this "
            "model's have a sliding window. Drop it, or add --disable-sliding-window, which limits "
            "the context to the window."
        )


def sequence_parallelism(vllm_config: Any) -> str | None:
    """The setting that switches it on, if one does."""
    given = vars(vllm_config.parallel_config) | vars(vllm_config)
    return next((x.rpartition(".")[2] for x in SEQUENCE_PARALLELISM if chosen(given, x)), None)


def memory_utilization(cache: Any) -> float:
    return float(getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization))


def request_cache_bytes(worker: Any) -> int:
    """What one request of the longest context takes of this worker's KV cache."""
    layers = hook(worker, "get_kv_cache_spec" if HAS_RUNNER_V1 else "get_kv_cache_layer_configs")()
    return sum(layer.max_memory_usage_bytes(worker.vllm_config) for layer in layers.values())
