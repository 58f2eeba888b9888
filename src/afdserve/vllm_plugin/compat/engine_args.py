"""Runs `configure` around `EngineArgs.create_engine_config`.

Only a platform may adjust vLLM's configuration, and AFD works on every platform. It must also
take `--enable-dbo` over before vLLM's own validation rejects it.
"""

import os
from collections.abc import Callable
from typing import Any

from afdserve.config import from_additional_config
from afdserve.vllm_plugin.choices.combinations import refuse_gpu_flags
from afdserve.vllm_plugin.command_lines import SEEDED_FORMAT, SEEDED_SWITCH
from afdserve.vllm_plugin.compat import (
    check_version,
    executor,
    importing_vllm,
    moved,
    validating,
    wrap,
)
from afdserve.vllm_plugin.cpu.parallelism import refuse_missing_parallelism


def _on_portable_platform() -> bool:
    from vllm.platforms import current_platform

    return type(current_platform).__name__ == "PortableCpuPlatform"


@importing_vllm()
def _create_engine_config(
    original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any
) -> Any:
    if self.load_format == SEEDED_FORMAT:
        os.environ[SEEDED_SWITCH] = "1"
        import afdserve.vllm_plugin.seeded  # noqa: F401
    if _on_portable_platform():
        refuse_gpu_flags(vars(self))
    config = from_additional_config(self.additional_config)
    if config is None:
        if _on_portable_platform():
            refuse_missing_parallelism(self)
        return original(self, *args, **kwargs)
    check_version()
    from afdserve.vllm_plugin import configure

    configure.adjust_arguments(self, config)
    with validating(self.model):
        vllm_config = original(self, *args, **kwargs)
    moved.check_routed_experts(vllm_config)
    configure.adjust_config(vllm_config)
    return vllm_config


def install() -> None:
    from vllm.engine.arg_utils import EngineArgs

    wrap(EngineArgs, "create_engine_config", _create_engine_config)
    executor.install()
