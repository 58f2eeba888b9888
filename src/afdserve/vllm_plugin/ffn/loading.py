"""Loads one shard of a model's experts through vLLM's own loaders, and nothing else of the model.

The model is built on the meta device, where loading a weight reads and stores nothing. Only the
expert layers are real, and they are sized for this shard.
"""

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from afdserve.backends import backend_of
from afdserve.backends.cpu import host
from afdserve.errors import ConfigError
from afdserve.experts.packing import Allocate
from afdserve.logs import log
from afdserve.vllm_plugin.compat.ungated import allow_ungated_experts
from afdserve.vllm_plugin.ffn.kernel_choice import suitable_backends
from afdserve.vllm_plugin.ffn.misfits import briefly, naming_misfits
from afdserve.vllm_plugin.ffn.shard import ShardExperts
from afdserve.vllm_plugin.model_info import expert_layers, has_experts, identify, served_draft
from afdserve.vllm_plugin.plain_experts import PlainMethod
from afdserve.vllm_plugin.quantised.experts import StoredExperts
from afdserve.vllm_plugin.quantised.loader import read_quantised_checkpoints
from afdserve.vllm_plugin.seam import RemoteExperts, replace_routed_experts


def _load(
    vllm_config: VllmConfig, config: ModelConfig, model: torch.nn.Module, shards: int
) -> None:
    is_dummy = vllm_config.load_config.load_format == "dummy"
    checked = [] if is_dummy else expert_layers(model, ShardExperts)
    for layer in checked:
        layer.mark_unloaded()
    loader = get_model_loader(vllm_config.load_config)
    with naming_misfits(loader, config, is_partial=shards > 1):
        loader.load_weights(model, config)
    for layer in checked:
        layer.check_loaded()
    if sum(layer.widen_unwatched() for layer in expert_layers(model, ShardExperts)):
        _load(vllm_config, config, model, shards)


def _build(vllm_config: VllmConfig, device: torch.device) -> torch.nn.Module:
    try:
        model: torch.nn.Module = initialize_model(vllm_config)
    except (AssertionError, AttributeError, NotImplementedError) as error:
        if backend_of(device) is not host():
            raise
        log.debug("vLLM's traceback:", exc_info=True)
        raise ConfigError(
            f"vLLM cannot build {vllm_config.model_config.architecture} on a CPU "
            f"({briefly(error)}), so host memory cannot hold its experts. Name a GPU with "
            "--ffn-devices."
        ) from None
    return model


class ShardLoader:
    """Construction builds the model, and reads no weight."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        shard: int,
        shards: int,
        device: torch.device,
        resident_layers: int = 0,
    ) -> None:
        self._vllm_config, self._shards = vllm_config, shards
        ShardExperts.shard, ShardExperts.shards, ShardExperts.home = shard, shards, device
        read_quantised_checkpoints()
        allow_ungated_experts()
        ShardExperts.backends = suitable_backends(vllm_config.model_config)
        replace_routed_experts(
            ShardExperts, vllm_config.model_config, resident_layers, RemoteExperts
        )
        with set_default_torch_dtype(vllm_config.model_config.dtype), torch.device("meta"):
            self._models = [(vllm_config.model_config, _build(vllm_config, device))]
            if draft := served_draft(vllm_config):
                drafter = initialize_model(vllm_config, model_config=draft)
                self._models += [(draft, drafter)] * has_experts(drafter)
        self.layers = [x for _, model in self._models for x in expert_layers(model, ShardExperts)]
        self.identity = identify(vllm_config, self.layers)

    def _run_loaders(self) -> None:
        with set_default_torch_dtype(self._vllm_config.model_config.dtype):
            for config, model in self._models:
                _load(self._vllm_config, config, model, self._shards)

    def _stored(self) -> list[StoredExperts]:
        """Of a quantised checkpoint on the CPU. vLLM's loaders only find these, and read none."""
        methods = [layer.quant_method for layer in self.layers]
        return [x.stored for x in methods if isinstance(x, PlainMethod) and x.stored]

    def measure(self) -> int:
        """The least that the loaded experts take. Call it once, before `load`."""
        if self._stored():
            self._run_loaders()
        parameters = [x for layer in self.layers for x in layer.parameters(recurse=False)]
        held = sum(x.nbytes for x in parameters if not x.is_meta)
        return held + sum(experts.bytes for experts in self._stored())

    def load(self, allocate: Allocate | None = None) -> None:
        """On the CPU, `allocate` may say where the experts are to lie."""
        for layer in self.layers:
            if allocate and isinstance(layer.quant_method, PlainMethod):
                layer.quant_method.load_into(layer, allocate)
        if not self._stored():
            self._run_loaders()
        with set_default_torch_dtype(self._vllm_config.model_config.dtype):
            for layer in self.layers:
                layer.finish()
        for kind, layer in {type(layer.quant_method): layer for layer in self.layers}.items():
            if kind is not PlainMethod:
                layer.check_kernel()
