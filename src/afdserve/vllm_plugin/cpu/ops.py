"""Torch versions of the few compiled operators that vLLM calls on the CPU."""

import functools

import torch

from afdserve.experts.reference import ACTIVATIONS
from afdserve.vllm_plugin.cpu import speculation

_libraries: list[torch.library.Library] = []
_ROUTER_ARGUMENTS = (
    "Tensor(a!) weights, Tensor(b!) ids, Tensor(c!) unused, Tensor logits, bool renormalize, "
    "Tensor? bias"
)


def _slot_mapping(
    query_start_loc: torch.Tensor,
    positions: torch.Tensor,
    block_table: torch.Tensor,
    slot_mapping: torch.Tensor,
    block_size: int,
) -> None:
    request = torch.repeat_interleave(query_start_loc.diff().long())
    position = positions[: len(request)]
    block = block_table[request, position // block_size].long()
    slot_mapping[: len(request)] = block * block_size + position % block_size


def _top_k(
    scoring: str,
    weights: torch.Tensor,
    ids: torch.Tensor,
    unused: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool,
    bias: torch.Tensor | None,
    scale: float = 1.0,
) -> None:
    """The bias sways which experts are chosen, but not their weights."""
    scores = logits.float().softmax(-1) if scoring == "softmax" else logits.float().sigmoid()
    chosen = (scores if bias is None else scores + bias).topk(ids.shape[1]).indices
    picked = scores.gather(1, chosen)
    if renormalize:
        picked /= picked.sum(-1, keepdim=True)
    torch.mul(picked, scale, out=weights)
    ids.copy_(chosen)


def _gated(activation: str, out: torch.Tensor, projected: torch.Tensor) -> None:
    out.copy_(ACTIVATIONS[activation](projected))


_GATED = {"silu_and_mul": "silu", "gelu_and_mul": "gelu", "gelu_tanh_and_mul": "gelu_tanh"}
_OPERATORS = (
    *(
        ("_C", name, "Tensor(a!) out, Tensor projected", functools.partial(_gated, activation))
        for name, activation in _GATED.items()
    ),
    ("_C", "init_cpu_memory_env", "int[] nodes", lambda nodes: None),
    (
        "_C",
        "compute_slot_mapping_kernel_impl",
        "Tensor starts, Tensor positions, Tensor blocks, Tensor(a!) slots, int block_size",
        _slot_mapping,
    ),
    (
        "_C",
        "eagle_prepare_next_token_padded_kernel_impl",
        "Tensor sampled, Tensor discarded, Tensor fallback, Tensor(a!) tokens, Tensor(b!) kept, "
        "int vocabulary, int width, int requests",
        lambda *arguments: speculation.last_tokens(*arguments[:-2]),
    ),
    (
        "_C",
        "eagle_prepare_inputs_padded_kernel_impl",
        "Tensor totals, Tensor kept, Tensor starts, Tensor(a!) rows, Tensor(b!) rejected, "
        "int requests",
        lambda *arguments: speculation.last_rows(*arguments[:-1]),
    ),
    (
        "_C",
        "eagle_step_slot_mapping_metadata_kernel_impl",
        "Tensor positions, Tensor blocks, Tensor(a!) lengths, Tensor(b!) next_positions, "
        "Tensor(c!) slots, int block_size, int limit, int no_slot",
        speculation.advance,
    ),
    # Only dummy runs have padding on the CPU, so its mask is ignored.
    (
        "_moe_C",
        "topk_softmax",
        f"{_ROUTER_ARGUMENTS}, Tensor? padding=None",
        lambda *arguments: _top_k("softmax", *arguments[:6]),
    ),
    (
        "_moe_C",
        "topk_sigmoid",
        f"{_ROUTER_ARGUMENTS}, float scale, Tensor? padding=None",
        lambda *arguments: _top_k("sigmoid", *arguments[:7]),
    ),
)


def define_missing() -> None:
    for namespace, name, arguments, function in _OPERATORS:
        if not hasattr(getattr(torch.ops, namespace), name):
            library = torch.library.Library(namespace, "FRAGMENT")
            library.define(f"{name}({arguments}) -> ()")
            library.impl(name, function, "CompositeExplicitAutograd")
            _libraries.append(library)
