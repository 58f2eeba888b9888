"""The seam: vLLM's `RoutedExperts`, replaced by a layer that has no weights and calls the service.

The router, shared experts and everything else stay in vLLM's own model code.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder
from vllm.model_executor.model_loader.utils import get_model_architecture

from afdserve.attention.exchange import Exchange
from afdserve.vllm_plugin.attention.micro_batches import MicroBatchSwitch
from afdserve.vllm_plugin.model_info import (
    RESIDENT_MARK,
    refuse_online_quantization,
    with_own_loader,
)

LOADING_METHODS = {"weight_loader", "load_weights", "get_expert_mapping"}


def _only_loads_differently(kind: type) -> bool:
    methods = [name for name, value in vars(kind).items() if hasattr(value, "__get__")]
    helpers = [name for name in methods if name[0] == "_" and not hasattr(RoutedExperts, name)]
    own = set(methods) - set(helpers)
    return bool(own) and own <= LOADING_METHODS  # Those registered below have no methods.


def _variant(kind: type, mixin: type | None, **attributes: Any) -> type:
    # Under the same name, by which compressed-tensors decides what is quantised.
    return type(kind.__name__, (mixin, kind) if mixin else (kind,), attributes)


def replace_routed_experts(
    replacement: type[RoutedExperts],
    model_config: ModelConfig,
    resident_layers: int = 0,
    if_resident: type[RoutedExperts] | None = None,
) -> None:
    """From now on, vLLM builds `replacement` wherever the model asks for `RoutedExperts`, or for
    a subclass that computes as it does. The first `resident_layers` stay as they are, or become
    `if_resident`."""
    built = itertools.count()

    def choosing(kind: type) -> type:
        resident = _variant(kind, if_resident, **{RESIDENT_MARK: True})
        replaced = _variant(kind, replacement)

        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            self.__class__ = resident if next(built) < resident_layers else replaced
            self.__init__(*args, **kwargs)

        return _variant(kind, None, __init__=__init__) if resident_layers else replaced

    get_model_architecture(model_config)  # The model's module defines its subclasses.
    for kind in [RoutedExperts, *filter(_only_loads_differently, RoutedExperts.__subclasses__())]:
        op_registry_oot.pop(kind.__name__, None)
        kind.register_oot(choosing(kind))


@dataclass
class Seam:
    """What all the expert layers of an attention rank share."""

    exchange: Exchange
    halves: MicroBatchSwitch
    in_dummy_run: bool = False
    """During vLLM's dummy runs. They send nothing, unless they are being captured."""
    slices_experts: bool = False
    """Whether tensor-parallel ranks divide the experts among them, and not the tokens."""

    @contextlib.contextmanager
    def dummy_run(self) -> Iterator[None]:
        before, self.in_dummy_run = self.in_dummy_run, True
        try:
            yield
        finally:
            self.in_dummy_run = before


class RemoteMethod(FusedMoEMethodBase):
    """vLLM's name for how a layer computes: here, by a request to the FFN ranks."""

    supports_internal_mk = True
    mk_can_overlap_shared_experts = True
    topk_indices_dtype = torch.int32

    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("RemoteExperts makes its placeholders with the real method")

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if parameter.is_meta:
                delattr(layer, name)

    def apply(
        self,
        layer: "RemoteExperts",
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        seam = layer.seam

        def meanwhile() -> None:
            # In this order, the shared experts' one output slot is never wanted by both halves.
            seam.halves.switch()
            if shared_experts is not None:
                shared_experts(shared_experts_input, SharedExpertsOrder.MK_INTERNAL_OVERLAPPED)

        # Each tensor-parallel rank sends its share; vLLM's all-reduce puts the result together.
        rank, ranks = (0, 1) if seam.slices_experts else (self.moe.tp_rank, self.moe.tp_size)
        rows = range(len(x) * rank // ranks, len(x) * (rank + 1) // ranks)
        if seam.in_dummy_run and not seam.exchange.backend.capturing():
            rows = range(0)
        seam.halves.routed()
        return seam.exchange.compute(
            layer.index, x, topk_ids, topk_weights,
            lane=seam.halves.current, rows=rows, meanwhile=meanwhile,
            split=seam.halves.splitting,
        )  # fmt: skip


class RemoteExperts(RoutedExperts):
    """Until loading ends it has the real layer's parameters, on the meta device, because model
    code looks them up by name and sometimes copies into them directly."""

    seam: Seam
    index: int
    quant_method: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with torch.device("meta"):
            try:
                super().__init__(*args, **kwargs)
            except (AssertionError, ValueError):
                # A tensor-parallel slice may cut a format's blocks, but this rank holds none.
                # The slice comes first, since some loaders copy slices straight in.
                moe = self.moe_config
                moe.intermediate_size_per_partition = moe.intermediate_size
                super().__init__(*args, **kwargs)
        refuse_online_quantization(self)
        for parameter in with_own_loader(self, *args, *kwargs.values()):
            parameter.weight_loader = self.weight_loader
        self.moe_config.hidden_dim = self.moe_config.hidden_dim_unpadded
        del self.quant_method
        self.quant_method = RemoteMethod(self.moe_config)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Any:
        """GPTQ's writers give every matrix a bias, for which vLLM 0.26.0 finds no parameter."""
        has_bias = self.moe_config.has_bias
        return super().load_weights(x for x in weights if has_bias or not x[0].endswith(".bias"))

    def weight_loader(self, *args: Any, **kwargs: Any) -> bool:
        return True

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]
