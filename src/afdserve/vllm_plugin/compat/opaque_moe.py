"""Hides a whole MoE layer from torch.compile, in an op that graphs can be split at.

On the CPU vLLM lets Dynamo trace into the layer, and a lane cannot be traced. vLLM's own op for
GPUs returns fresh tensors, which the next piece of a piecewise graph could not find again; this
one writes into tensors that the previous piece allocated.
"""

import torch
from torch import nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name, direct_register_custom_op

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.compat import hook

OP_NAME = "afd_moe"


def _moe(
    hidden: torch.Tensor,
    router_logits: torch.Tensor,
    shared_input: torch.Tensor | None,
    input_ids: torch.Tensor | None,
    routed_out: torch.Tensor,
    shared_out: torch.Tensor,
    layer_name: LayerNameType,
) -> None:
    runner = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    result = runner._forward_impl(hidden, router_logits, shared_input, input_ids)
    if isinstance(result, tuple):
        shared_out.copy_(result[0])
        result = result[1]
    routed_out.copy_(result)


direct_register_custom_op(
    OP_NAME, _moe, mutates_args=["routed_out", "shared_out"], fake_impl=lambda *_, **__: None
)


def _routed(
    hidden: torch.Tensor,
    router_logits: torch.Tensor,
    shared_input: torch.Tensor | None,
    input_ids: torch.Tensor | None,
    layer_name: LayerNameType,
    _unpadded: int,
) -> torch.Tensor:
    out = torch.empty_like(hidden)
    unused = hidden.new_empty(1)
    torch.ops.vllm.afd_moe(hidden, router_logits, shared_input, input_ids, out, unused, layer_name)
    return out


def _shared_and_routed(
    hidden: torch.Tensor,
    router_logits: torch.Tensor,
    shared_input: torch.Tensor,
    input_ids: torch.Tensor | None,
    layer_name: LayerNameType,
    _unpadded: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    out, shared = torch.empty_like(hidden), torch.empty_like(shared_input)
    torch.ops.vllm.afd_moe(hidden, router_logits, shared_input, input_ids, out, shared, layer_name)
    return shared, out


def make_opaque(model: nn.Module, *, captured: bool = False) -> None:
    """`captured` says that the pieces between the ops become device graphs."""
    for runner in model.modules():
        if captured and type(runner).__name__ == "TransformersMoERunner":
            raise ConfigError(
                "vLLM's Transformers back end wraps this model's experts in an op of its own, so "
                "the collective connector cannot stay outside graphs. Add --enforce-eager, or use "
                "another --connector."
            )
        if isinstance(runner, MoERunner):
            hook(runner, "_forward_entry")
            runner._forward_entry = _routed if runner.shared_experts is None else _shared_and_routed
