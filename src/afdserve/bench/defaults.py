"""What the benchmarks measure on each kind of device, unless they are told otherwise."""

from typing import Any, NamedTuple

from afdserve.errors import ConfigError

GPU_MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16",
    "num_hidden_layers": 48, "hidden_size": 2048, "vocab_size": 151936,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "norm_topk_prob": True, "max_position_embeddings": 40960,
}  # fmt: skip
CPU_MODEL = GPU_MODEL | {
    "num_hidden_layers": 4, "hidden_size": 512, "vocab_size": 4096, "num_attention_heads": 8,
    "head_dim": 64, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256,
}  # fmt: skip


class Defaults(NamedTuple):
    device: str
    model_name: str
    model: dict[str, Any]
    dtypes: tuple[str, ...]
    peer: str
    """Whose expert kernel ours is compared with."""
    read_floats: int
    """For measuring the memory's rate: many times what any cache holds."""
    product: tuple[int, str]
    """For measuring the arithmetic's: the side and dtype of a square matrix."""


DEFAULTS = {
    "gpu": Defaults(
        "cuda:0", "Qwen3-30B-A3B's shape", GPU_MODEL, ("bf16", "fp8"), "vllm", 1 << 30,
        (8192, "bfloat16"),
    ),
    "cpu": Defaults(
        "cpu", "a small shape", CPU_MODEL, ("bf16",), "torch", 1 << 28, (1024, "float32")
    ),
}  # fmt: skip


def defaults_for(backend: str) -> Defaults:
    if backend not in DEFAULTS:
        raise ConfigError("afd bench has no Ascend path. Set AFD_FORCE_CPU=1 to measure the CPU.")
    return DEFAULTS[backend]
