"""Seeded checkpoints that transformers cannot write: quantised, or with an MTP layer."""

import contextlib
import json
import re
import zlib

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.e2e.checkpoints import COMMON, SMALL, model_config, write_checkpoint

BLOCK = 128
FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
FP8_SCHEMES = {
    "block": {"activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]},
    "static": {"activation_scheme": "static"},
    "dynamic": {"activation_scheme": "dynamic"},
}
"""`static` and `dynamic` have one scale for each weight tensor."""
LARGEST_INPUT = 32.0
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


@contextlib.contextmanager
def edited(folder):
    """The tensors and the config of the checkpoint in `folder`, written back on leaving."""
    weights, config_file = folder / "model.safetensors", folder / "config.json"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    config = json.loads(config_file.read_text())
    yield tensors, config
    save_file(tensors, weights, {"format": "pt"})
    config_file.write_text(json.dumps(config))


def attentive(folder):
    """A Qwen3 MoE whose matrices span several FP8 blocks, and whose attention is sharp enough
    that a wrong KV cache shows. Its logits are damped, so that FP8's rounding stays within the
    tolerance of bfloat16."""
    sizes = {"hidden_size": 2 * BLOCK, "moe_intermediate_size": 2 * BLOCK}
    config = model_config("qwen3_moe", **sizes, num_experts=8, num_experts_per_tok=4)
    gains = {"q_norm": 2.0, "o_proj": 3.0, "mlp.gate.": 0.5, "lm_head": 0.35}
    with edited(write_checkpoint(config, folder)) as (tensors, _):
        for name, tensor in tensors.items():
            tensor *= next((gain for part, gain in gains.items() if part in name), 1.0)
    return folder


def fp8(folder, scheme):
    """`attentive`, quantised. Each scale is up to 16 times what it need be, which costs a
    floating-point format no precision, and makes a neighbour's scale a very wrong one."""
    with edited(attentive(folder)) as (tensors, config):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight, stem = tensors[name].float(), name.removesuffix("weight")
            rows, columns = (BLOCK, BLOCK) if scheme == "block" else weight.shape
            blocks = weight.view(-1, rows, weight.shape[1] // columns, columns)
            scale = blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            odd_expert = bool(re.search(r"experts\.\d*[13579]\.", name))
            scale *= 4 ** (torch.rand(scale.shape, generator=generator) + odd_expert)
            tensors[name] = (blocks / scale).view_as(weight).to(torch.float8_e4m3fn)
            if scheme == "block":
                tensors[stem + "weight_scale_inv"] = scale.squeeze((1, 3))
            else:
                tensors[stem + "weight_scale"] = scale.squeeze()
            if scheme == "static":
                # vLLM uses the largest of a layer's experts. A shard that used its own would clip.
                largest = 0.5 if re.search(r"experts\.[1-9]", name) else LARGEST_INPUT
                tensors[stem + "input_scale"] = torch.tensor(largest / FP8_MAX)
        routers = [name.removesuffix(".weight") for name in tensors if "mlp.gate." in name]
        config["quantization_config"] = {
            "quant_method": "fp8",
            "ignored_layers": ["lm_head", *routers],
            **FP8_SCHEMES[scheme],
        }
    return folder


def _expert_matrices(tensors):
    """Takes each out, and gives it with the stem of its name."""
    for name in [name for name in tensors if re.search(r"experts\.\d+\.\w+\.weight$", name)]:
        yield name.removesuffix("weight"), tensors.pop(name).float()


def _packed(nibbles, order=range(8)):
    """Each eight along the last dimension in one word."""
    words = nibbles.long().unflatten(-1, (-1, 8))[..., list(order)] << 4 * torch.arange(8)
    return words.sum(-1).to(torch.int32).contiguous()


def _compressed_tensors(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"experts": group},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
    }


def int4(folder, layout):
    """`attentive`, with 4-bit experts stored as `awq`, `gptq` or `compressed` (-tensors) does."""
    with edited(attentive(folder)) as (tensors, config):
        for stem, weight in _expert_matrices(tensors):
            groups = weight.unflatten(1, (-1, BLOCK))
            scale = (groups.abs().amax(2) / 7).bfloat16()
            zero = torch.full(scale.shape, 8)
            if layout == "awq":
                draw = torch.Generator().manual_seed(zlib.crc32(stem.encode()))
                zero = torch.randint(5, 11, scale.shape, generator=draw)
            levels = (groups / scale[..., None] + zero[..., None]).round().clamp(0, 15).flatten(1)
            parts = {
                "awq": {
                    "qweight": _packed(levels.T, AWQ_ORDER),
                    "qzeros": _packed(zero.T, AWQ_ORDER),
                    "scales": scale.T,
                },
                "gptq": {
                    "qweight": _packed(levels).T,
                    "qzeros": _packed(zero.T - 1),
                    "scales": scale.T,
                    "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // BLOCK,
                },
                "compressed": {
                    "weight_packed": _packed(levels),
                    "weight_scale": scale,
                    "weight_shape": torch.tensor(weight.shape),
                },
            }[layout]
            tensors |= {stem + name: part.contiguous() for name, part in parts.items()}
        common = {"quant_method": layout, "bits": 4, "group_size": BLOCK}
        config["quantization_config"] = {
            "awq": {**common, "zero_point": True, "modules_to_not_convert": ["attn", "gate"]},
            "gptq": {**common, "sym": True, "desc_act": False},
            "compressed": _compressed_tensors(
                "pack-quantized",
                {"num_bits": 4, "type": "int", "strategy": "group", "group_size": BLOCK},
            ),
        }[layout]
    return folder


def fp8_by_channel(folder):
    """`attentive`, with compressed-tensors' FP8 experts: a scale a row, and a scale a token."""
    with edited(attentive(folder)) as (tensors, config):
        for stem, weight in _expert_matrices(tensors):
            scale = weight.abs().amax(1, keepdim=True) / FP8_MAX
            tensors[stem + "weight"] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[stem + "weight_scale"] = scale
        bits = {"num_bits": 8, "type": "float"}
        config["quantization_config"] = _compressed_tensors(
            "float-quantized",
            {**bits, "strategy": "channel"},
            {**bits, "strategy": "token", "dynamic": True},
        )
    return folder


def gpt_oss(folder):
    """With its biases and its activation. As in the real one, kernels pad its widths."""
    sizes = {"hidden_size": 320, "intermediate_size": 192, "head_dim": 64, "sliding_window": 32}
    config = AutoConfig.for_model("gpt_oss", **COMMON | SMALL | sizes, num_local_experts=8)
    with edited(write_checkpoint(config, folder)) as (tensors, _):
        tensors["lm_head.weight"] *= 0.35
    return folder


def mxfp4(folder):
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    with edited(gpt_oss(folder)) as (tensors, config):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            groups = tensors.pop(name).float().mT.unflatten(2, (-1, 32))
            exponent = (groups.abs().amax(3) / levels[-1]).log2().ceil()
            size = groups.abs() / 2 ** exponent[..., None]
            codes = (size[..., None] - levels).abs().argmin(-1) + 8 * (groups < 0)
            tensors[name + "_blocks"] = _packed(codes).view(torch.uint8)
            tensors[name + "_scales"] = (exponent + 127).to(torch.uint8).contiguous()
        config["quantization_config"] = {"quant_method": "mxfp4"}
    return folder


def with_draft_layer(folder):
    """A GLM-4 MoE with an MTP layer that drafts well, but only if its own experts are right.

    The model's first layer does little, so a copy of its second, fed the next token's embedding,
    mostly agrees with it. The copy holds the experts in reverse order.
    """
    routing = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 8}
    config = model_config("glm4_moe", **routing, num_nextn_predict_layers=1)
    last, draft = "model.layers.1.", "model.layers.2."
    with edited(write_checkpoint(config, folder)) as (tensors, _):
        # One constant feature pushes the router's sigmoids into their tails. A token's last
        # expert, which rounding may exchange for another, then counts for little.
        tensors["model.embed_tokens.weight"][:, 0] = 4.0
        tensors[last + "mlp.gate.weight"][:, 0] = -3.0
        tensors["lm_head.weight"] *= 0.5
        for name in [name for name in tensors if name.startswith(last)]:
            copy = re.sub(
                r"(?<=\.experts\.)\d+",
                lambda expert: str(config.n_routed_experts - 1 - int(expert[0])),
                name.replace(last, draft),
            )
            tensors[copy] = tensors[name].flip(0) if "mlp.gate." in name else tensors[name].clone()
        norm, width = tensors["model.norm.weight"], config.hidden_size
        tensors[draft + "enorm.weight"] = torch.ones_like(norm)
        tensors[draft + "hnorm.weight"] = torch.ones_like(norm)
        tensors[draft + "eh_proj.weight"] = torch.eye(width, 2 * width, dtype=norm.dtype)
        tensors[draft + "shared_head.norm.weight"] = norm.clone()
    return folder
