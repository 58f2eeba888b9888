"""Configs for the planner's tests: three real shapes, and a small one for each kind of layer."""

import json
import os
from pathlib import Path

import pytest

from afdserve import cli

QWEN3_30B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128,
    "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
    "moe_intermediate_size": 768, "vocab_size": 151936,
}  # fmt: skip
DEEPSEEK_V3 = {
    "hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128, "q_lora_rank": 1536,
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "first_k_dense_replace": 3, "intermediate_size": 18432, "n_routed_experts": 256,
    "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    "vocab_size": 129280, "quantization_config": {"quant_method": "fp8"},
}  # fmt: skip
QWEN3_6 = {
    "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16, "head_dim": 256,
    "num_key_value_heads": 2, "attn_output_gate": True, "vocab_size": 248320,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "num_experts": 256, "num_experts_per_tok": 8,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
}  # fmt: skip

SMALL = {
    "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 16,
    "num_key_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 2, "vocab_size": 100,
    "moe_intermediate_size": 32, "intermediate_size": 128,
}  # fmt: skip
LATENT = {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
INDEXER = {"q_lora_rank": 32, "index_topk": 50, "index_n_heads": 2, "index_head_dim": 12}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 10, "n_groups": 1}
LINEAR = {
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}  # fmt: skip
KINDS = {
    "full": {},
    "sliding": {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "all sliding": {"sliding_window": 100},
    "window unused": {"sliding_window": 100, "use_sliding_window": False},
    "wider windows": {
        "sliding_window": 100, "hybrid_layer_pattern": [0, 1, 1, 1], "swa_num_key_value_heads": 4,
    },
    "chunked": {"model_type": "llama4_text", "attention_chunk_size": 100},
    "latent": LATENT,
    "sparse": {**LATENT, **INDEXER, "indexer_types": ["full", "shared"] * 2},
    "compressed": {
        **INDEXER, "compress_ratios": [0, 4, 100, 4, 0], "sliding_window": 10, "o_groups": 2,
        "o_lora_rank": 8,
    },
    "linear": {**LINEAR, "full_attention_interval": 4},
    "mamba": {**MAMBA, "hybrid_override_pattern": "ME*E", "mlp_hidden_act": "relu2"},
}  # fmt: skip
"""What to add to SMALL."""


def data(name):
    """Third parties' configs and measurements, which are not part of the repository."""
    if not (folder := os.environ.get("AFD_PLAN_DATA")):
        pytest.skip("AFD_PLAN_DATA names no folder with models/ and published/")
    return Path(folder, name)


def plan_json(capsys, model, line, *more):
    capsys.readouterr()
    cli.main(["plan", str(model), "--json", *line.split(), *more])
    return json.loads(capsys.readouterr().out)
