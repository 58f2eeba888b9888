"""The MoE architectures that both vLLM and transformers have, and a tiny config for each."""

import re
from pathlib import Path
from typing import NamedTuple

import transformers
from transformers import AutoConfig
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name
from vllm import ModelRegistry

from tests.e2e.checkpoints import COMMON, UNUSED_VISION_TOWER, VOCABULARY

TINY = {
    **COMMON, "pad_token_id": 2,
    "hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
    "num_hidden_layers": 2, "first_k_dense_replace": 1, "num_dense_layers": 1,
    "intermediate_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "moe_num_experts": 8,
    "num_experts_per_tok": 2, "moe_k": 2, "moe_topk": 2, "n_group": 2, "topk_group": 1,
    "num_nextn_predict_layers": 0,
}  # fmt: skip
"""Each config takes those of these fields that it has."""
LATENT = {"num_key_value_heads": 4, "head_dim": None, "q_lora_rank": 64, "kv_lora_rank": 64}
BIASED = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "first_k_dense_replace": 1}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
GEMMA = {
    "enable_moe_block": True, "top_k_experts": 2, "global_head_dim": 32,
    "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCABULARY,
    "tie_word_embeddings": True,
}  # fmt: skip


def sections(*sizes):
    return {"rope_parameters": {**ROPE, "mrope_section": list(sizes)}}


PARTICULAR = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "axk1": {**LATENT, **BIASED, "first_k_dense_replace": 0},
    "cohere2_moe": {"tie_word_embeddings": True, "logit_scale": 0.2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 128, "moe_num_experts": 8, "moe_top_k": 2},
        "num_key_value_heads": None, "d_model": 128, "n_heads": 4, "n_layers": 2,
    },
    "deepseek_v2": {**LATENT, "n_group": 1},
    "deepseek_v3": {**LATENT, **BIASED},
    "deepseek_v32": {**LATENT, **BIASED},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [32, 32], "hidden_size": 512},
    "exaone_moe": {"is_moe_layer": [False, True], "head_dim": 32},
    "gemma4": GEMMA,
    "gemma4_text": GEMMA,
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": {**LATENT, **BIASED},
    "glm4v_moe": {"head_dim": 32, "use_qk_norm": False, **sections(2, 3, 3)},
    "glm_moe_dsa": {**LATENT, **BIASED},
    "granitemoehybrid": {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "hunyuan_v1_moe": {
        "moe_intermediate_size": 64, "use_mixed_mlp_moe": True, "num_shared_expert": 1,
        "use_qk_norm": True,
    },
    "hy_v3": {
        "expert_hidden_dim": 32, "first_k_dense_replace": 1, "route_norm": True, "qk_norm": True,
    },
    "jamba": {"attn_layer_period": 1, "attn_layer_offset": 0},
    "kimi_linear": {**LATENT, "q_lora_rank": None, "mla_use_nope": True},
    "laguna": {"partial_rotary_factor": 0.5},
    "lfm2_moe": {"layer_types": ["full_attention"] * 2, "tie_word_embeddings": True},
    "llama4": {"intermediate_size_mlp": 64, "num_experts_per_tok": 1},
    "llama4_text": {"intermediate_size_mlp": 64, "num_experts_per_tok": 1},
    "longcat_flash": {
        **LATENT, "num_hidden_layers": None, "num_layers": 1, "zero_expert_num": 4,
        "ffn_hidden_size": 64, "expert_ffn_hidden_size": 32,
    },
    "mimo_v2_flash": {
        **BIASED, "v_head_dim": 32, "partial_rotary_factor": 0.5, "layernorm_epsilon": 1e-5,
        "layer_types": ["full_attention"] * 2, "hybrid_layer_pattern": [0, 0],
        "moe_layer_freq": [0, 1],
        "rope_parameters": {"full_attention": {**ROPE, "partial_rotary_factor": 0.5}},
        "rope_theta": ROPE["rope_theta"],
    },
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": {
        "num_hidden_layers": None, "layers_block_type": ["attention", "moe"],
        "moe_shared_expert_intermediate_size": 32,
    },
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen3_5_moe": {**LINEAR, "head_dim": 256},
    "qwen3_5_moe_text": {**LINEAR, "head_dim": 256},
    "qwen3_next": LINEAR,
    "qwen3_vl_moe": {**sections(6, 5, 5), "norm_topk_prob": True},
}  # fmt: skip
"""What else a model type's text config needs: to be consistent, or because vLLM reads a field that
published checkpoints have and transformers does not write. None takes a field of `TINY` away."""


class Architecture(NamedTuple):
    name: str
    """As vLLM spells it."""
    model_type: str
    vllm_file: str


def _has_experts(model_type):
    folder = Path(transformers.models.__path__[0], model_type_to_module_name(model_type))
    sources = (path.read_text() for path in folder.glob("modeling_*.py"))
    return any(re.search(r"^class \w*(Experts|MoE|Moe)\w*\(", text, re.M) for text in sources)


def architectures():
    model_types = {}
    for table in (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ):
        for model_type, name in table.items():
            known = model_types.setdefault(name.lower(), model_type)
            if name.endswith("CausalLM") and model_type == f"{known}_text":
                model_types[name.lower()] = model_type
    found = []
    for name, entry in sorted(ModelRegistry.models.items()):
        model_type = model_types.get(name.lower())
        if model_type and _has_experts(model_type):
            file = entry.module_name.removeprefix("vllm.").rpartition("models.")[2]
            found.append(Architecture(name, model_type, file))
    return found


def tiny_config(architecture):
    default = AutoConfig.for_model(architecture.model_type)
    text = default.get_text_config()
    fields = {key: value for key, value in TINY.items() if key in [*dir(text), *text.attribute_map]}
    fields.update(PARTICULAR.get(architecture.model_type, {}))
    fields = {key: value for key, value in fields.items() if value is not None}
    if text is default:
        config = AutoConfig.for_model(architecture.model_type, **fields)
        known = [*dir(config), *config.attribute_map]  # Some classes use a field and drop it.
        config.update({key: value for key, value in fields.items() if key not in known})
        return config
    tower = {**UNUSED_VISION_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower["out_hidden_size"] = fields["hidden_size"]
    vision = {key: value for key, value in tower.items() if hasattr(default.vision_config, key)}
    return AutoConfig.for_model(
        architecture.model_type, text_config=fields, vision_config=vision, tie_word_embeddings=False
    )
