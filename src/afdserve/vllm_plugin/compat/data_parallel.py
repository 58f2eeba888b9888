"""Lets data-parallel attention ranks step independently.

vLLM keeps the engines of an MoE model in lockstep, because they share its experts. Ours do not,
so the front end and the engines are told that the model is dense. The worker is told the truth:
model code needs its expert-parallel group. A subclass does it because it survives pickling into
an engine process, which decides before it loads any plugin.
"""

from vllm.config import ModelConfig, VllmConfig

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.compat import hook

_NEEDS_COORDINATOR = hook(VllmConfig, "needs_dp_coordinator")


class SeeminglyDenseConfig(ModelConfig):
    @property
    def is_moe(self) -> bool:
        return False


def _needs_coordinator(config: VllmConfig) -> bool:
    """Behind an external balancer vLLM starts none for a dense model, but its front end insists
    on one. It only passes the engines' loads on."""
    if isinstance(config.model_config, SeeminglyDenseConfig):
        return bool(config.parallel_config.data_parallel_size > 1)
    return bool(_NEEDS_COORDINATOR.fget(config))


def make_independent(vllm_config: VllmConfig) -> None:
    parallel = vllm_config.parallel_config
    if parallel.nnodes > parallel.data_parallel_size:
        raise ConfigError(
            "With AFD, --data-parallel-size cannot join tensor-parallel groups that span hosts. "
            "Start a server for each group: they can share the FFN ranks."
        )
    # Each engine lies on one host. Those of 0.26 would wait for workers on the others.
    parallel.nnodes, parallel.node_rank = 1, 0
    hook(ModelConfig, "is_moe")
    vllm_config.model_config.__class__ = SeeminglyDenseConfig
    VllmConfig.needs_dp_coordinator = property(_needs_coordinator)


def restore(model_config: ModelConfig) -> None:
    if isinstance(model_config, SeeminglyDenseConfig):
        model_config.__class__ = ModelConfig
