"""What config.json and flags show cannot work. `afd serve`, `afd ffn` and `afd doctor` ask here."""

import os
from collections.abc import Collection, Sequence
from importlib.metadata import version

from afdserve.config import ALL_LAYERS, CPU, AfdConfig, Device
from afdserve.errors import ConfigError
from afdserve.exchange.transports import without_shared_lanes
from afdserve.launch.checkpoint import Checkpoint, read_checkpoint
from afdserve.launch.model_config import (
    Json,
    expert_count,
    is_dense,
    longest_context,
    most_expert_layers,
)
from afdserve.vllm_plugin.choices import ascend, combinations, fields_of
from afdserve.vllm_plugin.choices.fields import Fields, chosen
from afdserve.vllm_plugin.choices.refused import ONLINE_QUANTISATIONS
from afdserve.vllm_plugin.command_lines import number_of_flag
from afdserve.vllm_plugin.quantised.model_config import check_cpu_flags
from afdserve.vllm_plugin.quantised.scheme import scheme_of, unsupported

LONG_CONTEXT = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
STATE_LAYERS = ("linear_attention", "mamba")


def check_servable(
    checkpoint: Checkpoint, shards: int, devices: Collection[Device], flags: Sequence[str] = ()
) -> None:
    """`devices` are those of this host's ranks, and `flags` are vLLM's."""
    if is_dense(checkpoint.config):
        raise ConfigError(
            f"{checkpoint.model} is a dense model: its config.json names no experts to split off. "
            "Serve it with plain vLLM."
        )
    if shards > (experts := expert_count(checkpoint.config) or shards):
        raise ConfigError(
            f"--ffn {shards} is more than the model's {experts} experts, so a shard would hold "
            "nothing. Lower it, or add copies with --ffn-replicas."
        )
    scheme = scheme_of(checkpoint.config, checkpoint.quant_config)
    if CPU in devices:
        if checkpoint.is_gguf:
            raise unsupported("GGUF")
        if scheme:
            scheme.check()
        if checkpoint.config:
            given = fields_of(flags)
            check_cpu_flags(scheme, chosen(given, "quantization"), chosen(given, "load_format"))
    if scheme and scheme.method == "bitsandbytes" and shards > 1:
        raise ConfigError("vLLM reads bitsandbytes' scales for all experts at once. Use --ffn 1.")
    longest, asked = longest_context(checkpoint.config), number_of_flag(flags, "--max-model-len")
    if longest and (asked or 0) > longest and not chosen(os.environ, LONG_CONTEXT):
        raise ConfigError(
            f"--max-model-len {asked:.0f} is beyond the model's {longest} positions. Lower it, "
            f"scale RoPE with --hf-overrides, or risk it with {LONG_CONTEXT}=1."
        )


def check_experts(checkpoint: Checkpoint, config: AfdConfig, flags: Sequence[str]) -> None:
    """That FFN ranks can hold what they would be given."""
    given, layers = fields_of(flags), config.resident_layers
    if layers == ALL_LAYERS or not checkpoint.config:
        return
    is_plain = not scheme_of(checkpoint.config, checkpoint.quant_config)
    method = chosen(given, "quantization")
    if is_plain and method in ONLINE_QUANTISATIONS and not chosen(given, "quantization_config"):
        raise combinations.online_quantisation()
    most = most_expert_layers(checkpoint.config)
    if most and (layers or 0) >= most and not combinations.speculates(given):
        raise combinations.no_layer_left()


def check_attention(
    checkpoint: Checkpoint, config: AfdConfig, given: Fields, tensor_parallel: int, backend: str
) -> None:
    """`backend` is that of the attention ranks."""
    heads, model = checkpoint.config.get("num_attention_heads"), _traits(checkpoint.config, given)
    if isinstance(heads, int) and heads % tensor_parallel:
        raise ConfigError(
            f"Tensor parallelism of {tensor_parallel} does not divide the model's {heads} "
            "attention heads. Choose a size that does."
        )
    draft = chosen(given, "speculative_config.model")
    if draft and chosen(given, "speculative_config.method") == "draft_model" and _is_moe(draft):
        raise combinations.draft_has_experts()
    if config.enable_dbo:
        combinations.refuse_beside_overlap(given, model, backend)
    ON_BACKEND[backend](checkpoint, config, given)


def _on_cpu(checkpoint: Checkpoint, config: AfdConfig, given: Fields) -> None:
    if "cpu" not in version("vllm"):  # vLLM's own CPU build has a platform of its own.
        combinations.refuse_gpu_flags(given)
        combinations.refuse_what_the_cpu_lacks(given, _traits(checkpoint.config, given))


def _on_gpu(checkpoint: Checkpoint, config: AfdConfig, given: Fields) -> None:
    combinations.refuse_offloading(given)


def _on_npu(checkpoint: Checkpoint, config: AfdConfig, given: Fields) -> None:
    combinations.refuse_offloading(given)
    without_shared_lanes(config, "Ascend")
    ascend.refuse_on_ascend(given, config)
    scheme = scheme_of(checkpoint.config, checkpoint.quant_config)
    ascend.refuse_quantised(scheme.method if scheme else chosen(given, "quantization"))


ON_BACKEND = {CPU: _on_cpu, "gpu": _on_gpu, "npu": _on_npu}


def _is_moe(model: str) -> bool:
    try:
        return (expert_count(read_checkpoint(model, ["--load-format=dummy"]).config) or 0) > 1
    except ConfigError:  # vLLM may find it with a token or a revision of its own.
        return False


def _traits(model: Json, given: Fields) -> combinations.Traits:
    uses_window = model.get("use_sliding_window", True) and not given.get("disable_sliding_window")
    return combinations.Traits(
        is_hybrid=any(kind in STATE_LAYERS for kind in model.get("layer_types") or ()),
        has_window=bool(uses_window and model.get("sliding_window")),
        is_encoder_decoder=bool(model.get("is_encoder_decoder")),
        is_sparse=any(map(model.get, combinations.SPARSE_KEYS)),
    )
