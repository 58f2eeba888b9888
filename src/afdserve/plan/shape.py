"""The sizes of a model that decide its memory and speed, read from its config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afdserve.doctor.sources import has_experts, read_model_config
from afdserve.errors import ConfigError

ACTIVATION_BYTES = 2
LAYER_TYPES = ("full_attention", "linear_attention")
UNMODELLED = (
    "attn_layer_period", "expert_layer_period", "hybrid_override_pattern", "moe_layer_interval",
    "interleave_moe_layer_step", "moe_layer_freq", "ffn_config", "zero_expert_num",
)  # fmt: skip
"""Keys that lay a model out in a way that `shape_of` cannot follow, unless they are 0 or 1."""


@dataclass(frozen=True)
class Shape:
    hidden: int
    layers: int
    full_layers: int
    """Those with a KV cache. The others have linear attention."""
    expert_layers: int
    experts: int
    top_k: int
    expert_width: int
    dense_parameters: int
    """Of all layers, less the routed experts."""
    embedding_parameters: int
    """Of the input embedding, and again of the output head."""
    weight_bytes: float
    heads: int
    kv_heads: int
    """The most ranks that can divide the cache between them: 1 for latent attention."""
    kv_bytes: int
    """For one token in one layer."""
    context_flops: int
    """For one query against one cached token in one layer."""
    state_bytes: int
    """Of linear attention, for one request in all layers."""

    @property
    def expert_parameters(self) -> int:
        """Of one expert in one layer."""
        return 3 * self.hidden * self.expert_width


def model_source(model: str) -> str | None:
    """What vLLM takes for the `model` that `read_config` took. It reads no file of another name."""
    if not (path := Path(model)).is_file():
        return model
    return str(path.parent) if path.name == "config.json" else None


def read_config(model: str) -> dict[str, Any]:
    """`model` is a config.json, its folder, or a name on the hub."""
    path = Path(model) / "config.json" if Path(model).is_dir() else Path(model)
    if not Path(model).exists():
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download(model, "config.json", etag_timeout=10))
        except Exception as error:  # The hub's and its HTTP client's errors share no base class.
            raise ConfigError(
                f"{model} is no file or folder, and the hub did not give its config.json "
                f"({type(error).__name__}). Check the name, or download that file."
            ) from None
    return read_model_config(path)


class _Fields:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    def __call__(self, *names: str, default: int | None = None) -> int:
        """The first of these that is set. Without a default, it must be."""
        for name in names:
            value = self._config.get(name)
            if value is None or (value == 0 and default is not None):
                continue
            if isinstance(value, bool) or not isinstance(value, int) or value < 1:
                raise ConfigError(f"{name} is {value!r} in config.json. It must be a count.")
            return value
        if default is None:
            raise ConfigError(f"config.json has no {names[0]}, which the planner needs. Add it.")
        return default


def _attention(get: _Fields, gated: bool) -> tuple[int, int, int, int]:
    """One layer's parameters, `kv_heads`, `kv_bytes` and `context_flops`."""
    hidden, heads = get("hidden_size"), get("num_attention_heads")
    if latent := get("kv_lora_rank", default=0):
        rope, plain, value = get("qk_rope_head_dim"), get("qk_nope_head_dim"), get("v_head_dim")
        query, rank = heads * (plain + rope), get("q_lora_rank", default=0)
        parameters = rank * (hidden + query) if rank else hidden * query
        parameters += hidden * (latent + rope + heads * value) + latent * heads * (plain + value)
        return parameters, 1, ACTIVATION_BYTES * (latent + rope), 2 * heads * (2 * latent + rope)
    size = get("head_dim", default=hidden // heads)
    kv_heads = get("num_key_value_heads", default=heads)
    parameters = hidden * size * ((2 + gated) * heads + 2 * kv_heads)
    return parameters, kv_heads, 2 * ACTIVATION_BYTES * kv_heads * size, 4 * heads * size


def _linear_attention(get: _Fields) -> tuple[int, int]:
    """One layer's parameters, and its float32 state for one request."""
    keys = get("linear_num_key_heads") * get("linear_key_head_dim")
    values = get("linear_num_value_heads") * get("linear_value_head_dim")
    return get("hidden_size") * (2 * keys + 3 * values), 4 * values * get("linear_key_head_dim")


def _weight_bytes(config: dict[str, Any]) -> float:
    quantization = config.get("quantization_config")
    if not quantization:
        return 2.0
    method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
    if method == "fp8":
        return 1.0
    raise ConfigError(
        f"The planner knows 16-bit and FP8 weights, not {method}. "
        "Plan with such a checkpoint's config.json."
    )


def _expert_layers(config: dict[str, Any], layers: int) -> int:
    get = _Fields(config)
    first = get("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0)
    every, dense = get("decoder_sparse_step", default=1), set(config.get("mlp_only_layers") or [])
    dense |= {i for i, kind in enumerate(config.get("mlp_layer_types") or []) if kind == "dense"}
    if count := sum((i + 1) % every == 0 and i not in dense for i in range(first, layers)):
        return count
    raise ConfigError("By its config.json no layer of this model has experts. Use plain vLLM.")


def shape_of(config: dict[str, Any]) -> Shape:
    get = _Fields(config)
    if not has_experts(config):
        raise ConfigError("This is a dense model: it has no experts to split off. Use plain vLLM.")
    kinds = config.get("layer_types") or []
    unknown = [f"{kind} layers" for kind in kinds if kind not in LAYER_TYPES]
    if unknown := unknown + [key for key in UNMODELLED if config.get(key) not in (None, 0, 1)]:
        raise ConfigError(
            f"The planner has no model of {unknown[0]}. Measure this one with `afd bench serve`."
        )
    experts = get("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")
    hidden, layers = get("hidden_size"), get("num_hidden_layers")
    if (top_k := get("num_experts_per_tok", "moe_k")) > experts:
        raise ConfigError(f"config.json sends a token to {top_k} of {experts} experts. Correct it.")
    linear, expert_layers = kinds.count("linear_attention"), _expert_layers(config, layers)

    width = get("moe_intermediate_size", "intermediate_size")
    count = get("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", default=0)
    shared = get(
        "shared_expert_intermediate_size", "shared_intermediate_size", default=count * width
    )
    attention, *cache = _attention(get, bool(config.get("attn_output_gate")))
    linear_parameters, state = _linear_attention(get) if linear else (0, 0)
    dense = (layers - linear) * attention + linear * linear_parameters
    dense += expert_layers * hidden * (3 * shared + experts)
    if layers > expert_layers:
        dense += (layers - expert_layers) * 3 * hidden * get("intermediate_size")
    return Shape(
        hidden=hidden,
        layers=layers,
        full_layers=layers - linear,
        expert_layers=expert_layers,
        experts=experts,
        top_k=top_k,
        expert_width=width,
        dense_parameters=dense,
        embedding_parameters=hidden * get("vocab_size"),
        weight_bytes=_weight_bytes(config),
        heads=get("num_attention_heads"),
        kv_heads=cache[0],
        kv_bytes=cache[1],
        context_flops=cache[2],
        state_bytes=linear * state,
    )
