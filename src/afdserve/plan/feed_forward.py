"""The other half of a layer: routed experts, shared experts, or a dense MLP."""

from typing import NamedTuple

from afdserve.errors import ConfigError
from afdserve.plan.keys import Keys, refuse
from afdserve.plan.mixers import block_pattern


class Experts(NamedTuple):
    total: int
    top_k: int
    width: int
    matrices: int
    latent: int
    """The width of their rows, where that is not the model's."""


def routed_experts(get: Keys) -> Experts:
    count = get("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")
    top_k = get("num_experts_per_tok", "moe_k", "moe_top_k", "top_k_experts", "experts_per_token")
    if top_k > count:
        raise ConfigError(f"config.json sends a token to {top_k} of {count} experts. Correct it.")
    matrices = 2 if get.raw("mlp_hidden_act") == "relu2" else 3
    width = get("moe_intermediate_size", "intermediate_size")
    return Experts(count, top_k, width, matrices, get("moe_latent_size", default=0))


def expert_layers(get: Keys, layers: int) -> set[int]:
    if pattern := block_pattern(get, layers):
        return {i for i, kind in enumerate(pattern) if kind in ("E", "moe")}
    if kinds := get.each_layer("mlp_layer_types", layers):
        return {i for i, kind in enumerate(kinds) if kind != "dense"}
    if listed := get.raw("moe_layers_enum", "moe_layers"):
        numbers = str(listed).strip("[]").replace(" ", "").split(",")
        return {i for i in range(layers) if str(i) in numbers}
    if isinstance(get.raw("moe_layer_freq"), list):
        return {i for i, flag in enumerate(get.each_layer("moe_layer_freq", layers)) if flag}
    first = get("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0)
    ends = get("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", default=1)
    starts, dense = get("moe_layer_freq", default=1), get.raw("mlp_only_layers") or []
    if not isinstance(dense, list):
        refuse(f"mlp_only_layers of {dense!r}")
    return {i for i in range(first, layers) if not ((i + 1) % ends or i % starts or i in dense)}


def feed_forwards(get: Keys, layers: int, experts: Experts) -> list[dict[str, int]]:
    """For each layer, its matrices other than the routed experts, as in `Mixer.matrices`."""
    hidden, sparse = get("hidden_size"), expert_layers(get, layers)
    pattern = block_pattern(get, layers) or ["mlp"] * layers

    def mlp(module: str, width: int) -> dict[str, int]:
        names = ("down_proj", "up_proj", "gate_proj")[: experts.matrices]
        return {f"{module}.{name}": hidden * width for name in names if width}

    def dense() -> dict[str, int]:
        names = "intermediate_size_mlp", "dense_intermediate_size", "intermediate_size"
        return mlp("mlp", get(*names))

    count = get("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", default=0)
    shared = get(
        "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size",
        "shared_intermediate_size", "share_expert_dim", default=count * experts.width,
    )  # fmt: skip
    beside = {"mlp.gate": hidden * experts.total} | mlp("mlp.shared_experts", shared)
    if experts.latent:
        beside |= {f"mlp.fc{end}_latent_proj": hidden * experts.latent for end in (1, 2)}
    if get.raw("enable_moe_block"):
        beside |= dense()
    return [
        beside if layer in sparse else dense() if kind in ("mlp", "-") else {}
        for layer, kind in enumerate(pattern)
    ]
