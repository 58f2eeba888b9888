"""Loads one shard of a model's experts through vLLM's own loaders, and nothing else of the model.

The model is built on the meta device, where loading a weight reads and stores nothing. Only the
expert layers are real, and they are sized for this shard.
"""

from collections.abc import Callable

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from afdserve.errors import ConfigError
from afdserve.exchange.control.messages import Identity
from afdserve.vllm_plugin.ffn.shard import ShardExperts
from afdserve.vllm_plugin.model_info import expert_layers, has_experts, identify, served_draft
from afdserve.vllm_plugin.plain_experts import PlainMethod
from afdserve.vllm_plugin.seam import replace_routed_experts


def _load(
    vllm_config: VllmConfig, config: ModelConfig, model: torch.nn.Module, shards: int
) -> None:
    is_dummy = vllm_config.load_config.load_format == "dummy"
    checked = [] if is_dummy else expert_layers(model, ShardExperts)
    for layer in checked:
        layer.mark_unloaded()
    try:
        get_model_loader(vllm_config.load_config).load_weights(model, config)
    except (IndexError, RuntimeError) as error:
        if shards == 1 or isinstance(error, torch.OutOfMemoryError):
            raise
        raise ConfigError(
            f"vLLM's loader for {type(model).__name__} failed on a shard of the experts ({error}). "
            "Some loaders can only fill all experts at once: try a single FFN rank."
        ) from error
    for layer in checked:
        layer.check_loaded()
    if sum(layer.widen_unwatched() for layer in expert_layers(model, ShardExperts)):
        _load(vllm_config, config, model, shards)


def load_shard(
    vllm_config: VllmConfig,
    shard: int,
    shards: int,
    device: torch.device,
    on_identity: Callable[[Identity], None],
) -> list[ShardExperts]:
    """`on_identity` is called before any weight is read."""
    ShardExperts.shard, ShardExperts.shards, ShardExperts.home = shard, shards, device
    replace_routed_experts(ShardExperts, vllm_config.model_config)
    with set_default_torch_dtype(vllm_config.model_config.dtype):
        with torch.device("meta"):
            models = [(vllm_config.model_config, initialize_model(vllm_config))]
            if draft := served_draft(vllm_config):
                drafter = initialize_model(vllm_config, model_config=draft)
                models += [(draft, drafter)] * has_experts(drafter)
        layers = [layer for _, model in models for layer in expert_layers(model, ShardExperts)]
        on_identity(identify(vllm_config, layers))
        for config, model in models:
            _load(vllm_config, config, model, shards)
        for layer in layers:
            layer.finish()
    for kind, layer in {type(layer.quant_method): layer for layer in layers}.items():
        if kind is not PlainMethod:
            layer.check_kernel()
    return layers
