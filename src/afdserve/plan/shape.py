"""The sizes of a model that decide its memory and speed, read from its config.json."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from afdserve.errors import ConfigError
from afdserve.launch.checkpoint import CONFIG, QUANT_CONFIG
from afdserve.launch.model_config import has_experts, read_json, read_model_config
from afdserve.plan.feed_forward import expert_layers, feed_forwards, routed_experts
from afdserve.plan.keys import Keys, refuse
from afdserve.plan.mixers import Cache, block_pattern, mixers
from afdserve.plan.quantisation import EXPERTS, UNQUANTISED, formats_of

MAX_LAYERS = 1024
UNMODELLED = (
    "attn_layer_period", "expert_layer_period", "ffn_config", "zero_expert_num",
    "linear_attn_config", "num_kv_shared_layers", "hidden_size_per_layer_input",
    "attention_other_setting", "layer_group_size", "per_layer_config",
)  # fmt: skip
"""Keys that lay a model out in a way that `describe` cannot follow, unless they are 0 or 1."""
CHECKED = {
    "deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "ernie4_5_moe", "flex_olmo",
    "gemma4_text", "glm4_moe", "glm4_moe_lite", "glm4v_moe_text", "glm_moe_dsa", "gpt_oss",
    "granitemoe", "granitemoeshared", "kimi_k2", "llama4_text", "mimo_v2_flash", "minimax_m2",
    "mixtral", "nemotron_h", "olmoe", "phimoe", "qwen2_moe", "qwen3_5_moe_text", "qwen3_moe",
    "qwen3_next", "qwen3_vl_moe_text", "step3_text", "step3p7",
}  # fmt: skip
"""The architectures whose sizes the tests compare with published ones, or with transformers'."""


@dataclass(frozen=True)
class Shape:
    """Part of a stored profile, so a new field needs a default that older profiles meant."""

    hidden: int
    layers: int
    full_layers: int
    """Those with a KV cache. This and the three fields from `kv_heads` yield to `caches`."""
    expert_layers: int
    experts: int
    top_k: int
    expert_width: int
    dense_parameters: int
    """Of all layers, less the routed experts."""
    embedding_parameters: int
    """Of the input embedding, and again of the output head."""
    weight_bytes: float
    """For a parameter of the routed experts."""
    heads: int
    kv_heads: int
    kv_bytes: int
    context_flops: int
    state_bytes: int
    """Of linear attention or Mamba, for one request in all layers."""
    caches: tuple[Cache, ...] = ()
    """Given unless all layers with a cache have the same plain attention."""
    expert_matrices: int = 3
    expert_latent: int = 0
    expert_format: str = ""
    dense_weight_bytes: float = 0.0
    """The mean, where it is not `weight_bytes`."""
    dense_format: str = ""
    dense_quantised: float = 0.0
    """The share of the dense parameters that have `dense_format`."""
    is_tied: bool = False
    blocks_a_layer: int = 2

    @property
    def is_cut_whole(self) -> bool:
        """Whether overlap may cut a step only between requests: with linear or sparse attention."""
        return bool(self.state_bytes) or any(kind.most_read for kind in self.all_caches)

    @property
    def row_width(self) -> int:
        """Of what is sent to an expert."""
        return self.expert_latent or self.hidden

    @property
    def expert_parameters(self) -> int:
        """Of one expert in one layer."""
        return self.expert_matrices * self.row_width * self.expert_width

    @property
    def expert_bytes(self) -> float:
        return self.expert_layers * self.experts * self.expert_parameters * self.weight_bytes

    @property
    def embedding_bytes(self) -> float:
        return UNQUANTISED.bytes * self.embedding_parameters * (1 if self.is_tied else 2)

    @property
    def other_bytes(self) -> float:
        each = self.dense_weight_bytes or self.weight_bytes
        return self.dense_parameters * each + self.embedding_bytes

    @property
    def all_caches(self) -> tuple[Cache, ...]:
        sizes = self.kv_bytes, self.context_flops, self.kv_heads, self.full_layers
        return self.caches or (Cache(*sizes),)

    def request_bytes(self, context: float, tp: int = 1, *, is_fp8: bool = False) -> float:
        """One request's cache and state, on one of `tp` ranks."""
        caches = (x.entry_bytes(tp, is_fp8) * x.kept(context) for x in self.all_caches)
        return sum(caches) + self.state_bytes / tp


def model_source(model: str) -> str | None:
    """What vLLM takes for the `model` that `read_config` took. It reads no file of another name."""
    if not (path := Path(model)).is_file():
        return model
    return str(path.parent) if path.name == CONFIG else None


def _from_hub(model: str) -> Path:
    from afdserve.launch.hub import HubModel

    hub = HubModel(model, ())
    try:
        files = hub.files()
    except ConfigError:
        if cached := hub.cached():
            return cached
        raise
    return hub.download_quietly([CONFIG, *[QUANT_CONFIG] * (QUANT_CONFIG in files)])


def read_config(model: str) -> dict[str, Any]:
    """`model` is a config.json, its folder, or a name on the hub."""
    path = Path(model) if Path(model).exists() else _from_hub(model)
    path = path / CONFIG if path.is_dir() else path
    config, beside = read_model_config(path), path.with_name(QUANT_CONFIG)
    if not config.get("quantization_config") and beside.is_file():
        config["quantization_config"] = read_json(beside)
    return config


def _unchecked(get: Keys) -> list[str]:
    if get.model_type in CHECKED:
        return []
    unread = f" It did not use {', '.join(keys)}." if (keys := get.unread()) else ""
    return [
        f"The planner has not been checked on model_type {get.model_type}, and takes the keys of "
        f"config.json to mean what they do in other models.{unread}"
    ]


def describe(config: dict[str, Any]) -> tuple[Shape, list[str]]:
    """The shape, and a sentence on each thing that it may have missed."""
    if not has_experts(config):
        raise ConfigError("This is a dense model: it has no experts to split off. Use plain vLLM.")
    get = Keys(config)
    for key in UNMODELLED:
        if get.raw(key) not in (None, 0, 1, {}):
            refuse(key)
    hidden, experts = get("hidden_size"), routed_experts(get)
    if (layers := get("num_hidden_layers")) > MAX_LAYERS:
        refuse(f"more than {MAX_LAYERS} layers")
    if not (sparse := expert_layers(get, layers)):
        raise ConfigError("By its config.json no layer of this model has experts. Use plain vLLM.")
    mixing, is_single = mixers(get, layers), bool(block_pattern(get, layers))

    def named(layer: int, matrix: str) -> str:
        module = "mixer." + matrix.partition(".")[2] if is_single else matrix
        return f"model.layers.{layer}.{module}"

    dense = {
        named(layer, matrix): size
        for layer, others in enumerate(feed_forwards(get, layers, experts))
        for matrix, size in (mixing[layer].matrices | others).items()
    }
    routed = [named(layer, f"{EXPERTS}.0.down_proj") for layer in sparse]
    quantisation = get.raw("quantization_config"), get.raw("expert_dtype")
    formats, notes = formats_of(*quantisation, [*dense, *routed], layers)
    by_format: Counter[str] = Counter()
    for name, size in dense.items():
        by_format[formats[name].name] += size
    total, unquantised = by_format.total(), by_format.pop(UNQUANTISED.name, 0)
    weight_bytes = sum(formats[name].bytes for name in routed) / len(routed)
    dense_bytes = sum(size * formats[name].bytes for name, size in dense.items()) / total

    counted = Counter(cache for mixer in mixing for cache in mixer.caches)
    caches = tuple(replace(x, layers=count) for x, count in counted.items())
    first = caches[0] if caches else refuse("a model without attention")
    is_plain = caches == (Cache(first.bytes, first.flops, first.heads, first.layers),)
    shape = Shape(
        hidden=hidden,
        layers=layers,
        full_layers=sum(bool(mixer.caches) for mixer in mixing),
        expert_layers=len(sparse),
        experts=experts.total,
        top_k=experts.top_k,
        expert_width=experts.width,
        dense_parameters=total,
        embedding_parameters=hidden * get("vocab_size"),
        weight_bytes=weight_bytes,
        heads=get("num_attention_heads"),
        kv_heads=first.heads,
        kv_bytes=first.bytes,
        context_flops=first.flops,
        state_bytes=sum(mixer.state_bytes for mixer in mixing),
        caches=() if is_plain else caches,
        expert_matrices=experts.matrices,
        expert_latent=experts.latent,
        expert_format=Counter(formats[name].name for name in routed).most_common(1)[0][0],
        dense_weight_bytes=0.0 if dense_bytes == weight_bytes else dense_bytes,
        dense_format=max(by_format, key=by_format.__getitem__, default=""),
        dense_quantised=1 - unquantised / total,
        is_tied=bool(get.raw("tie_word_embeddings")),
        blocks_a_layer=1 if is_single else 2,
    )
    return shape, _unchecked(get) + notes


def shape_of(config: dict[str, Any]) -> Shape:
    return describe(config)[0]
