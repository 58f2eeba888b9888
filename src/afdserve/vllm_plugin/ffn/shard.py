"""vLLM's `RoutedExperts`, sized for one shard, taking only that shard's weights from a loader."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from afdserve.errors import ConfigError
from afdserve.experts.cpu.matmul import fits_bfloat16, suits_kernel
from afdserve.placement import shard_experts
from afdserve.vllm_plugin.compat import hook
from afdserve.vllm_plugin.devices import support_for
from afdserve.vllm_plugin.ffn.kernel_choice import method_for, unsuitable
from afdserve.vllm_plugin.model_info import (
    refuse_online_quantization,
    with_own_loader,
)
from afdserve.vllm_plugin.plain_experts import PlainMethod
from afdserve.vllm_plugin.quantised.experts import lacks

UNLOADED = torch.tensor(list(b"\xff\xa5afd?\xff\xff"), dtype=torch.uint8)
"""Marks both ends of each expert's matrices. vLLM's own check misses an absent expert."""
PROBE_TOKENS = 16


class ShardExperts(RoutedExperts):
    shard: ClassVar[int]
    shards: ClassVar[int]
    home: ClassVar[torch.device]
    backends: ClassVar[tuple[str, ...]]

    def __init__(
        self, layer_name: str, params_dtype: torch.dtype, moe_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.model_experts = moe_config.num_experts
        self.held = shard_experts(self.shard, self.shards, self.model_experts)
        self._loading = self.held
        moe_config.num_local_experts = len(self.held)
        sizes = moe_config.hidden_dim_unpadded, moe_config.intermediate_size_per_partition
        with self.home:
            super().__init__(layer_name, params_dtype, moe_config, *args, **kwargs)
        refuse_online_quantization(self)
        self.width = sizes[0]
        self.padded = (self.hidden_size, self.intermediate_size_per_partition) != sizes
        # Static input scales are merged into their maximum, so a shard needs those of all experts.
        # The methods with `use_global_sf` see to that themselves, or do not merge.
        self._input_scales = [
            parameter
            for name, parameter in self.named_parameters(recurse=False)
            if name.endswith("input_scale") and not hasattr(self.quant_method, "use_global_sf")
        ]
        for scale in self._input_scales:
            scale.data = scale.new_ones(self.model_experts, *scale.shape[1:])
        # The CPU's float32 kernel reads bfloat16, so matrices are that until a value needs more.
        self._narrow: set[str] = set()
        self._watched: set[str] = set()
        for name, parameter in self.named_parameters(recurse=False):
            wide = parameter.dim() == 3 and parameter.dtype == torch.float32
            if wide and parameter.is_cpu and suits_kernel(parameter):
                parameter.data = torch.empty_like(parameter, dtype=torch.bfloat16)
                self._narrow.add(name)
            # By name: vLLM keeps a copy of a parameter's attributes, which must hold no weights.
            parameter.copy_ = functools.partial(self._copy_held, name)
        for parameter in with_own_loader(self, *args, *kwargs.values()):
            parameter.weight_loader = functools.partial(self._load_held, parameter.weight_loader)

    @contextlib.contextmanager
    def _loading_as(self, ids: range) -> Iterator[None]:
        before, self._loading = self._loading, ids
        try:
            yield
        finally:
            self._loading = before

    def _load_held(
        self,
        loader: Callable[..., bool | None],
        param: torch.nn.Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        """A method's own loader may take an expert's id for its place in the parameter."""
        if expert_id not in self.held:
            return False
        with self._loading_as(range(len(self.held))):
            place = expert_id - self.held.start
            return loader(param, loaded_weight, weight_name, shard_id, place, return_success)

    def _copy_held(self, name: str, source: torch.Tensor) -> torch.Tensor:
        """Some models bypass `weight_loader`, and copy all experts straight into a parameter."""
        target: torch.Tensor = getattr(self, name)
        if source.shape[:1] == (self.global_num_experts,) != target.shape[:1]:
            source = source[self.held.start : self.held.stop]
        self._make_room(target, source)
        return target.data.copy_(source)

    def _make_room(self, parameter: torch.Tensor, source: torch.Tensor) -> None:
        """Call before `source` is written into `parameter`."""
        for name in [name for name in self._narrow if getattr(self, name) is parameter]:
            self._watched.add(name)
            if not fits_bfloat16(source):
                self._widen(name)

    def _widen(self, name: str) -> None:
        unloaded = [(end == UNLOADED).all(dim=1) for owner, end in self._ends() if owner == name]
        parameter = getattr(self, name)
        parameter.data = parameter.data.float()
        self._narrow.remove(name)
        ends = [end for owner, end in self._ends() if owner == name]
        for end, experts in zip(ends, unloaded, strict=True):
            end[experts] = UNLOADED

    def widen_unwatched(self) -> bool:
        """Whether a loader wrote to a matrix's data directly, and so may have rounded it."""
        unwatched = self._narrow - self._watched
        for name in unwatched:
            self._widen(name)
        return bool(unwatched)

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        if support_for(self.home.type).has_vllm_experts:
            build = functools.partial(super()._get_quant_method, prefix, quant_config, moe_config)
            return method_for(moe_config, self.backends, build)
        if quant_config is not None:
            raise ConfigError(
                f"Experts quantised with {quant_config.get_name()} need FFN ranks on a GPU, or on "
                "afdserve's own CPU platform."
            )
        return PlainMethod(moe_config)

    def update_expert_map_info(self) -> None:
        self.local_num_experts = len(self.held)
        experts = range(self.global_num_experts)
        table = [self._map_global_expert_id_to_local_expert_id(expert) for expert in experts]
        self.register_buffer("_expert_map", torch.tensor(table, dtype=torch.int32))
        self.register_buffer("expert_mask", None)

    def _map_global_expert_id_to_local_expert_id(self, expert_id: int) -> int:
        return expert_id - self._loading.start if expert_id in self._loading else -1

    def weight_loader(
        self,
        param: torch.nn.Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int | None,
        return_success: bool = False,
    ) -> bool | None:
        for_all = any(param is scale for scale in self._input_scales)
        stacked = loaded_weight.dim() == 3 or expert_id is None
        if stacked and len(loaded_weight) == self.global_num_experts:
            loaded_weight = loaded_weight[self.held.start : self.held.stop]
            expert_id = self.held.start
        if expert_id in self._loading:
            self._check_shape(param, loaded_weight, shard_id)
            self._make_room(param, loaded_weight)
        with self._loading_as(range(self.global_num_experts) if for_all else self._loading):
            loaded: bool | None = super().weight_loader(
                param, loaded_weight, weight_name, shard_id, expert_id, return_success
            )
        return loaded

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]

    def _check_shape(self, param: torch.Tensor, loaded_weight: torch.Tensor, part: str) -> None:
        """vLLM takes a matrix that is too small for one that its kernel has padded."""
        plain = self.quant_config is None and not (self.padded or param.is_meta)
        if plain and param.dim() == 3 and part in ("w1", "w2", "w3"):
            rows, columns = param.shape[1:]
            shape = rows // 2 if part != "w2" and self.moe_config.is_act_and_mul else rows, columns
            if loaded_weight.shape[-2:] not in (shape, (rows, columns)):
                raise ValueError(f"an expert's matrix there is {list(shape)}")

    def _ends(self) -> list[tuple[str, torch.Tensor]]:
        size, ends = len(UNLOADED), []
        for name, parameter in self.named_parameters(recurse=False):
            if parameter.dim() == 3 and parameter[0].nbytes >= 2 * size and not parameter.is_meta:
                data = parameter.data.view(len(self.held), -1).view(torch.uint8)
                ends += [(name, data[:, :size]), (name, data[:, -size:])]
        return ends

    def mark_unloaded(self) -> None:
        if not self.padded:  # A mark in the padding would stay there.
            for _, end in self._ends():
                end.copy_(UNLOADED.expand_as(end))

    def _unloaded(self) -> list[tuple[str, torch.Tensor]]:
        """For each parameter's name, which experts lack it. Padded weights start as zeros."""
        if not self.padded:
            return [(name, (end.cpu() == UNLOADED).all(dim=1)) for name, end in self._ends()]
        return [
            (name, torch.tensor([not expert.view(torch.uint8).any() for expert in parameter.data]))
            for name, parameter in self.named_parameters(recurse=False)
            if name.endswith("_weight")
        ]

    def check_loaded(self) -> None:
        for name, unloaded in self._unloaded():
            if len(absent := unloaded.nonzero()):
                raise lacks(name, self.held[int(absent[0])], self.layer_name)

    def finish(self) -> None:
        """From here on ids are those of `ExpertLayer`, whose extra id maps to no expert."""
        for parameter in self.parameters(recurse=False):
            vars(parameter).pop("copy_", None)
        count = len(self.held)
        self.global_num_experts = self.moe_config.num_experts = count + 1
        self._expert_map = torch.tensor([*range(count), -1], dtype=torch.int32, device=self.home)
        self.quant_method.process_weights_after_loading(self)
        if not isinstance(self.quant_method, PlainMethod):
            hook(self, "_ensure_moe_quant_config_init")()  # vLLM's runner would, at its first step.

    def check_kernel(self) -> None:
        """vLLM does not say which kernels honour the map of experts, so try it."""
        with self.home:
            hidden = torch.ones(PROBE_TOKENS, self.width, dtype=self.params_dtype)
            ids = torch.arange(PROBE_TOKENS * self.top_k, dtype=torch.int32) % len(self.held)
            ids, weights = ids.view(PROBE_TOKENS, -1), torch.ones(PROBE_TOKENS, self.top_k).float()
        self(hidden, ids, weights)  # This leaves results behind in the kernel's workspace.
        ids[0] = len(self.held)
        if self(hidden, ids, weights)[0].any():
            method = type(self.quant_method).__name__
            raise unsuitable(f"{method} cannot skip the experts of other FFN ranks", self.backends)

    def forward(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        if self.hidden_size != self.width:
            hidden = F.pad(hidden, (0, self.hidden_size - self.width))
        out: torch.Tensor = self.forward_modular(hidden, weights, ids)
        return out[:, : self.width].contiguous()
