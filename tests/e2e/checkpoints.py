"""Seeded checkpoints of real architectures, made on the spot with no download.

`mini` keeps a model's expert count, top-k, shared experts, head sizes and layer types, and shrinks
the rest. `wide` also keeps its real widths, with few layers and a small vocabulary.

    python -m tests.e2e.checkpoints qwen3_moe FOLDER [--wide] [--swap-expert]
"""

import argparse
import zlib
from pathlib import Path

VOCABULARY = 1024
COMMON = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
SMALL = {
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
"""The sizes of a `mini` checkpoint, unless its architecture says otherwise."""

# name: (transformers' model type, the mini config, what `wide` changes)
ARCHITECTURES = {
    "qwen3_moe": (
        "qwen3_moe",
        {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True,
         "moe_intermediate_size": 32},
        {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32,
         "num_key_value_heads": 4},
    ),
    "deepseek_v2_lite": (
        "deepseek_v2",
        {"num_hidden_layers": 3, "first_k_dense_replace": 1, "num_attention_heads": 16,
         "num_key_value_heads": 16, "q_lora_rank": None, "kv_lora_rank": 512,
         "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
         "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6,
         "moe_intermediate_size": 32, "topk_method": "greedy", "n_group": 1, "topk_group": 1,
         "norm_topk_prob": False, "routed_scaling_factor": 1.0},
        {"hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408},
    ),
    "qwen3_6": (
        "qwen3_5_moe",
        {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"],
         "head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
         "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4,
         "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 32,
         "shared_expert_intermediate_size": 32, "mamba_ssm_dtype": "float32",
         "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000,
                             "partial_rotary_factor": 0.25, "mrope_interleaved": True,
                             "mrope_section": [11, 11, 10]}},
        {"hidden_size": 2048, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
         "num_attention_heads": 16, "linear_num_key_heads": 16, "linear_num_value_heads": 32},
    ),
    "granite_moe": (
        "granitemoe",
        {"hidden_size": 256, "num_local_experts": 32, "num_experts_per_tok": 8,
         "attention_multiplier": 0.125},
        {"hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16,
         "num_key_value_heads": 8},
    ),
    "glm4_moe": (
        "glm4_moe",
        {"head_dim": 64, "first_k_dense_replace": 1, "n_routed_experts": 32, "n_shared_experts": 1,
         "num_experts_per_tok": 4, "moe_intermediate_size": 32, "n_group": 4, "topk_group": 2,
         "routed_scaling_factor": 2.5},
        {},
    ),
    "mixtral": (
        "mixtral",
        {"head_dim": 64, "num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 48},
        {},
    ),
}  # fmt: skip
UNUSED_VISION_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}


def model_config(name, wide=False, **changes):
    from transformers import AutoConfig

    model_type, mini, widths = ARCHITECTURES[name]
    fields = {**COMMON, **SMALL, **mini, **(widths if wide else {}), **changes}
    if model_type == "qwen3_5_moe":
        vision = {**UNUSED_VISION_TOWER, "out_hidden_size": fields["hidden_size"]}
        return AutoConfig.for_model(
            model_type, text_config=fields, vision_config=vision, tie_word_embeddings=False
        )
    return AutoConfig.for_model(model_type, **fields)


def model_class(config):
    import transformers

    multimodal = hasattr(config, "vision_config")
    return (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )


def _is_expert(name, parameter):
    return parameter.dim() == 3 and "conv" not in name


def _gain(name, parameter):
    """Chosen so that one wrong expert stands out from rounding.

    The router is sharp, so a token's first expert counts for much, while its last, which rounding
    may exchange for another, counts for little. The experts outweigh the rest of a layer.
    """
    if name.endswith(("gate.weight", "router.weight", "router.layer.weight")):
        return 4.0 if len(parameter) > 1 else 1.0
    if "lm_head" in name:
        return 2.0
    if "linear_attn.out_proj" in name:
        return 0.15  # Its input is normalised, which magnifies rounding where it is near zero.
    return 1.0 if _is_expert(name, parameter) else 0.5


def _seed_weights(model):
    import torch

    for name, parameter in model.named_parameters():
        generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(parameter.shape, generator=generator, device=parameter.device)
        if name.endswith(("A_log", "dt_bias")):
            values = noise * 0.5 - 1
        elif parameter.dim() < 2:
            values = parameter.data + noise * 0.1
        elif "embed" in name:
            values = noise
        else:
            values = noise * _gain(name, parameter) * parameter.shape[-1] ** -0.5
        parameter.data.copy_(values)


def _swap_expert(model):
    """The planted fault: in the first expert layer alone, expert 3 gets expert 4's weights."""
    experts = [(name, p) for name, p in model.named_parameters() if _is_expert(name, p)]
    for _, parameter in experts[:2]:
        parameter.data[3] = parameter.data[4]


def _write_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    # Some model types are read as BPE whatever the file says. vLLM 0.35 then fails to start
    # unless its probe, "x", gives a token.
    words = {"x" if i == 2 else f"t{i}": i for i in range(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, "x"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="t0", eos_token="t1")
    wrapped.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    wrapped.save_pretrained(folder)


def make_checkpoint(name, folder, *, wide=False, swap_expert=False, device="cpu"):
    """Write a bfloat16 checkpoint and its tokenizer to `folder`, and return that."""
    return write_checkpoint(model_config(name, wide), folder, swap_expert, device)


def write_checkpoint(config, folder, swap_expert=False, device="cpu"):
    import torch

    torch.manual_seed(0)
    with torch.device(device):
        model = model_class(config).from_config(config, dtype=torch.bfloat16)
    _seed_weights(model)
    if swap_expert:
        _swap_expert(model)
    model.cpu().save_pretrained(folder)
    _write_tokenizer(folder)
    return Path(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=ARCHITECTURES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--wide", action="store_true", help="keep the model's real widths")
    parser.add_argument("--swap-expert", action="store_true", help="plant one wrong expert")
    parser.add_argument("--device", default="cpu", help="where to draw; each draws other weights")
    args = parser.parse_args()
    make_checkpoint(
        args.name, args.folder, wide=args.wide, swap_expert=args.swap_expert, device=args.device
    )


if __name__ == "__main__":
    main()
