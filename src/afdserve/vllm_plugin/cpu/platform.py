"""The platform class: defaults that suit a laptop, and refusals of what is missing."""

import os
from typing import Any

import psutil
import torch

from afdserve.backends.devices import KEEP_DTYPE, START_METHOD, forced_cpu
from afdserve.experts.cpu.matmul import has_fast_bfloat16
from afdserve.vllm_plugin.choices.combinations import lacks, refuse_what_the_cpu_lacks
from afdserve.vllm_plugin.compat import moved
from afdserve.vllm_plugin.compat.cpu_platform import PlatformBase
from afdserve.vllm_plugin.quantised.model_config import check_load_format, hide_from_vllm

PACKAGE = "afdserve.vllm_plugin.cpu"
BLOCK_SIZE = 32
MAX_DEFAULT_KV_BYTES = 4 << 30

# DeepSeek's latent attention then runs as ordinary attention.
os.environ["VLLM_MLA_DISABLE"] = "1"
os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")


class PortableCpuPlatform(PlatformBase):
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """What `--dtype auto` may choose. Without hardware for it, bfloat16 is the slower."""
        if forced_cpu() == KEEP_DTYPE:
            return [torch.bfloat16, torch.float16, torch.float32]
        return [torch.bfloat16, torch.float32] if has_fast_bfloat16() else [torch.float32]

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        hide_from_vllm()

    @classmethod
    def import_kernels(cls) -> None:
        from afdserve.vllm_plugin.cpu import ops

        ops.define_missing()

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_mla or attn_selector_config.use_sparse:
            raise lacks("sparse or latent attention")
        return f"{PACKAGE}.attention.PagedSdpaBackend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{PACKAGE}.lora.PortablePunica"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{PACKAGE}.communicator.PortableCommunicator"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        """Compile only on request, which a `cudagraph_mode` counts as: it takes minutes."""
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        if compilation.mode is None and not compilation.cudagraph_mode:
            compilation.mode = CompilationMode.NONE
        compilation.custom_ops[:] = ["none"]

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
        model, executor = vllm_config.model_config, parallel.distributed_executor_backend
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{PACKAGE}.worker.PortableCpuWorker"
        block_size = cache.block_size if cache.user_specified_block_size else BLOCK_SIZE
        start_method = os.environ.get(START_METHOD, "spawn")
        super().check_and_update_config(vllm_config)
        # No threads are bound here, so a rank needs no freshly started process of its own.
        os.environ[START_METHOD] = start_method
        parallel.distributed_executor_backend = executor
        if model is None:
            return
        check_load_format(vllm_config)
        if not model.is_hybrid:
            cache.block_size = block_size
        given = vars(vllm_config) | {"kv_cache_dtype": cache.cache_dtype}
        refuse_what_the_cpu_lacks(given, moved.traits(model))
        moved.check_routed_experts(vllm_config)
        if cache.kv_cache_memory_bytes is None:
            cache.kv_cache_memory_bytes = min(
                MAX_DEFAULT_KV_BYTES, psutil.virtual_memory().total // 12
            )
            if model.original_max_model_len is None:
                model.original_max_model_len = -1  # As long a context as the cache holds.
