"""What vLLM's models keep outside a forward pass, and the other half of a step would overwrite."""

import functools
from collections.abc import Callable

import torch
from torch import nn

Restore = Callable[[], object]
Save = Callable[[int], Restore]
"""Given the number of tokens in this half, puts its state aside."""


def _attribute(owner: object, name: str, tokens: int) -> Restore:
    return functools.partial(setattr, owner, name, getattr(owner, name))


def _rows(buffer: torch.Tensor, tokens: int) -> Restore:
    return functools.partial(buffer[:tokens].copy_, buffer[:tokens].clone())


def shared_state(model: nn.Module) -> list[Save]:
    """A router's output for its zero experts, which is added after the exchange, and the tokens
    that sparse attention chose, which later layers may reuse."""
    saves: list[Save] = []
    buffers = {}
    for module in model.modules():
        if hasattr(router := getattr(module, "router", None), "_zero_expert_output"):
            saves.append(functools.partial(_attribute, router, "_zero_expert_output"))
        if (buffer := getattr(module, "topk_indices_buffer", None)) is not None:
            buffers[buffer.data_ptr()] = buffer
    return saves + [functools.partial(_rows, buffer) for buffer in buffers.values()]
