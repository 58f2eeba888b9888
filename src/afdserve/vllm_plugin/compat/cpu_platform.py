"""Where the portable platform's classes must differ between vLLM versions."""

from typing import Any

import torch

from afdserve.vllm_plugin.compat import importing_vllm

with importing_vllm():  # vLLM loads its platform before any other code of ours.
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

STANDALONE_RUNNER = hasattr(CpuPlatform, "uses_standalone_cpu_model_runner")
"""From 0.35, the only runner that needs no Triton. It has no speculative decoding."""


class PlatformBase(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """0.35 insists on Triton for x86, so it is not told the architecture."""
        platform = _AnyArchitecture if STANDALONE_RUNNER else cls
        CpuPlatform.check_and_update_config.__func__(platform, vllm_config)
        if STANDALONE_RUNNER:
            vllm_config.kernel_config.enable_jit_warmup = False  # There is no kernel to compile.


class _AnyArchitecture(PlatformBase):
    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER


class TokenMajorCache:
    """For an attention back end whose cache is [blocks, tokens, heads, key and value] in memory."""

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        """What 0.26 asks."""
        return num_blocks, block_size, num_kv_heads, 2 * head_size

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """What 0.35 asks."""
        from vllm.v1.kv_cache_layout import KVCacheLayout

        return (KVCacheLayout.LBNHC,)


def token_major(kv_cache: torch.Tensor) -> torch.Tensor:
    """0.35 hands over a view with the heads first, whatever the order in memory."""
    return kv_cache.transpose(1, 2) if STANDALONE_RUNNER else kv_cache
