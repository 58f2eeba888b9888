"""Loads one shard of a model's experts through vLLM's own loaders, and nothing else of the model.

The model is built on the meta device, where loading a weight reads and stores nothing. Only the
expert layers are real, and they are sized for this shard.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from afdserve.errors import ConfigError
from afdserve.exchange.messages import Identity
from afdserve.placement import shard_experts
from afdserve.vllm_plugin.plain_experts import PlainMethod
from afdserve.vllm_plugin.seam import replace_routed_experts
from afdserve.vllm_plugin.survey import expert_layers, identify, refuse_online_quantization

UNLOADED = torch.tensor(list(b"\xff\xa5afd?\xff\xff"), dtype=torch.uint8)
"""Marks both ends of each expert's matrices. vLLM's own check misses an absent expert."""


class ShardExperts(RoutedExperts):
    shard: ClassVar[int]
    shards: ClassVar[int]
    home: ClassVar[torch.device]

    def __init__(
        self, layer_name: str, params_dtype: torch.dtype, moe_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.held = shard_experts(self.shard, self.shards, moe_config.num_experts)
        moe_config.num_local_experts = len(self.held)
        with self.home:
            super().__init__(layer_name, params_dtype, moe_config, *args, **kwargs)
        refuse_online_quantization(self)
        if self.hidden_size != moe_config.hidden_dim_unpadded or self.quant_method.is_monolithic:
            raise ConfigError(
                f"{type(self.quant_method).__name__} pads or routes inside its kernel, which an "
                "FFN rank cannot use. Choose another with --moe-backend."
            )

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        if self.home.type == "cuda":
            return super()._get_quant_method(prefix, quant_config, moe_config)
        if quant_config is not None:
            raise ConfigError(
                f"Experts quantised with {quant_config.get_name()} need FFN ranks on a GPU."
            )
        return PlainMethod(moe_config)

    def update_expert_map_info(self) -> None:
        self.local_num_experts = len(self.held)
        experts = range(self.global_num_experts)
        table = [self._map_global_expert_id_to_local_expert_id(expert) for expert in experts]
        self.register_buffer("_expert_map", torch.tensor(table, dtype=torch.int32))
        self.register_buffer("expert_mask", None)

    def _map_global_expert_id_to_local_expert_id(self, expert_id: int) -> int:
        return expert_id - self.held.start if expert_id in self.held else -1

    def weight_loader(
        self,
        param: torch.nn.Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        if loaded_weight.dim() == 3 and len(loaded_weight) == self.global_num_experts:
            loaded_weight = loaded_weight[self.held.start : self.held.stop]
            expert_id = self.held.start
        loaded: bool | None = super().weight_loader(
            param, loaded_weight, weight_name, shard_id, expert_id, return_success
        )
        return loaded

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]

    def _ends(self) -> list[tuple[str, torch.Tensor]]:
        size, ends = len(UNLOADED), []
        for name, parameter in self.named_parameters(recurse=False):
            if parameter.dim() == 3 and parameter[0].nbytes >= 2 * size:
                data = parameter.data.view(len(self.held), -1).view(torch.uint8)
                ends += [(name, data[:, :size]), (name, data[:, -size:])]
        return ends

    def mark_unloaded(self) -> None:
        for _, end in self._ends():
            end.copy_(UNLOADED.expand_as(end))

    def check_loaded(self) -> None:
        for name, end in self._ends():
            absent = (end.cpu() == UNLOADED).all(dim=1).nonzero()
            if len(absent):
                raise ConfigError(
                    f"The checkpoint lacks {name} of expert {self.held[int(absent[0])]} in "
                    f"{self.layer_name}. Check that it is complete and matches its config.json."
                )

    def finish(self) -> None:
        """From here on ids are those of `ExpertLayer`, whose extra id maps to no expert."""
        count = len(self.held)
        self.global_num_experts = count + 1
        self._expert_map = torch.tensor([*range(count), -1], dtype=torch.int32, device=self.home)
        self.quant_method.process_weights_after_loading(self)

    def forward(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        out: torch.Tensor = self.forward_modular(hidden, weights, ids)
        return out


def load_shard(
    vllm_config: VllmConfig,
    shard: int,
    shards: int,
    device: torch.device,
    on_identity: Callable[[Identity], None],
) -> list[ShardExperts]:
    """`on_identity` is called before any weight is read."""
    ShardExperts.shard, ShardExperts.shards, ShardExperts.home = shard, shards, device
    replace_routed_experts(ShardExperts)
    with set_default_torch_dtype(vllm_config.model_config.dtype):
        with torch.device("meta"):
            model = initialize_model(vllm_config)
        layers = expert_layers(model, ShardExperts)
        on_identity(identify(vllm_config, layers))
        checked = layers if vllm_config.load_config.load_format != "dummy" else []
        for layer in checked:
            layer.mark_unloaded()
        get_model_loader(vllm_config.load_config).load_weights(model, vllm_config.model_config)
        for layer in checked:
            layer.check_loaded()
        for layer in layers:
            layer.finish()
    return layers
