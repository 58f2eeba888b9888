"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.6, in plain torch."""

import itertools

import torch
import torch.nn.functional as F
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from afdserve.vllm_plugin.cpu.attention import PagedMetadata
from afdserve.vllm_plugin.cpu.finite import finite_prefix

CHUNK = 64


def delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each token: S *= decay; S += outer(beta * (v - S k), k); out = S q.

    `q`, `k` and `v` are [heads, tokens, size], `log_decay` and `beta` [heads, tokens], and
    `state` [heads, value size, key size]. A chunk's corrections `beta * (v - S k)` depend on each
    other only through earlier tokens, so one triangular solve finds them all.
    """
    outputs, count = [], q.shape[1]
    good = finite_prefix(k, v, log_decay, beta) if count > 1 else count
    for start, stop in itertools.pairwise(sorted({*range(0, count, CHUNK), good, count})):
        qs, ks, vs = (x[:, start:stop] for x in (q, k, v))
        total = log_decay[:, start:stop].cumsum(1)[..., None]
        betas = beta[:, start:stop, None]
        between = (total - total.mT).clamp(max=0).exp().tril()
        corrections = betas * (vs - total.exp() * (ks @ state.mT))
        if qs.shape[1] > 1:
            coupling = betas * between * (ks @ ks.mT)
            corrections = torch.linalg.solve_triangular(
                coupling, corrections, upper=False, unitriangular=True
            )
        outputs.append(total.exp() * (qs @ state.mT) + (between * (qs @ ks.mT)) @ corrections)
        state = total[:, -1:].exp() * state + corrections.mT @ (ks * (total[:, -1:] - total).exp())
    return torch.cat(outputs, dim=1), state


def _unit(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def gated_delta_net(
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: LayerNameType,
) -> None:
    """The body of vLLM's `cpu_gdn_attention_core` operator: convolution, then the delta rule."""
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    metadata = context.attn_metadata[layer.prefix]
    histories, states = layer.kv_cache
    if is_conv_state_dim_first():
        histories = histories.mT
    taps = layer.conv1d.weight[:, 0].float()
    _, heads, value_size, key_size = states.shape
    keys_width = (mixed_qkv.shape[1] - heads * value_size) // 2
    log_decay = -layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias)
    beta = b.float().sigmoid()
    starts = metadata.non_spec_query_start_loc.tolist()
    # Which requests are new is read from a full-attention layer: this layer's own metadata takes
    # a prompt of one token for a decode, which would continue from the slot's last user.
    paged = next(m for m in context.attn_metadata.values() if isinstance(m, PagedMetadata))

    for index, slot in enumerate(metadata.non_spec_state_indices_tensor.tolist()):
        tokens = slice(starts[index], starts[index + 1])
        if paged.sequences[index].length == tokens.stop - tokens.start:
            histories[slot], states[slot] = 0, 0
        window = torch.cat([histories[slot].float(), mixed_qkv[tokens].float()])
        histories[slot] = window[-histories.shape[1] :]
        mixed = (window.unfold(0, taps.shape[1], 1) * taps).sum(-1)
        if layer.conv1d.bias is not None:
            mixed += layer.conv1d.bias
        q, k, v = F.silu(mixed).split([keys_width, keys_width, heads * value_size], dim=-1)
        q, k = (
            _unit(x.unflatten(1, (-1, key_size))).repeat_interleave(
                heads * key_size // keys_width, 1
            )
            for x in (q, k)
        )
        inputs = q * key_size**-0.5, k, v.unflatten(1, (heads, -1)), log_decay[tokens], beta[tokens]
        q, k, v, decays, betas = (x.transpose(0, 1) for x in inputs)
        out, states[slot] = delta_rule(q, k, v, decays, betas, states[slot].float())
        core_attn_out[tokens] = out.transpose(0, 1)
