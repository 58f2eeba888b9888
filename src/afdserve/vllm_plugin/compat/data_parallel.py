"""Lets data-parallel attention ranks step independently.

vLLM keeps the engines of an MoE model in lockstep, because they share its experts. Ours do not,
so the front end and the engines are told that the model is dense. The worker is told the truth:
model code needs its expert-parallel group. A subclass does it because it survives pickling into
an engine process, which decides before it loads any plugin.
"""

from vllm.config import ModelConfig

from afdserve.vllm_plugin.compat import hook


class SeeminglyDenseConfig(ModelConfig):
    @property
    def is_moe(self) -> bool:
        return False


def report_dense(model_config: ModelConfig) -> None:
    hook(ModelConfig, "is_moe")
    model_config.__class__ = SeeminglyDenseConfig


def restore(model_config: ModelConfig) -> None:
    if isinstance(model_config, SeeminglyDenseConfig):
        model_config.__class__ = ModelConfig
