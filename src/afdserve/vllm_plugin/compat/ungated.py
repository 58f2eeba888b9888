"""vLLM 0.26 refuses experts without a gate on a CPU, since its own kernel lacks them."""

from collections.abc import Callable
from typing import Any

from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from afdserve.vllm_plugin.compat import wrap


def _finish(original: Callable[[Any], None], config: Any) -> None:
    try:
        original(config)
    except NotImplementedError as error:
        if "is_act_and_mul" not in str(error):  # That check comes last.
            raise


def allow_ungated_experts() -> None:
    wrap(FusedMoEConfig, "__post_init__", _finish)
