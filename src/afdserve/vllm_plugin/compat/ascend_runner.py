"""Has an FFN rank on Ascend build its expert layers under vLLM's own MoE runner.

vllm-ascend makes its runner the default. That one replaces the layer's way of computing, moves a
tensor off the meta device and insists that the layer holds every expert. An FFN rank never calls
the runner, and only it installs this.
"""

from typing import Any

from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.compat import replace


def _runner(*, runtime_activation: Any = None, tid2eid: Any = None, **arguments: Any) -> MoERunner:
    """`tid2eid` is a routing table, which only the attention side needs."""
    if runtime_activation is not None:
        raise ConfigError(
            f"FFN ranks lack the experts' activation, {type(runtime_activation).__name__}. "
            "Serve this model with plain vLLM."
        )
    return MoERunner(**arguments)


def install() -> None:
    from vllm_ascend.patch.platform import patch_fused_moe

    replace(patch_fused_moe, "_DefaultAscendMoERunner", _runner)
