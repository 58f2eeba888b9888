"""Flags that cannot work with each other, or with a model or a device.

`afd serve` asks before any rank starts, with what the command line and config.json show. The
attention server asks again, since `vllm serve` starts it without the launcher.
"""

import re
from typing import NamedTuple

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.choices.fields import Fields, chosen, spelt
from afdserve.vllm_plugin.choices.passed import STRAIGHT_TO_GPU
from afdserve.vllm_plugin.compat import has_runner_v1

HOLDS_EXPERTS = re.compile(r"(.*\.)?((routed_)?experts|w(13|2)_\w+|mlp|\w*moe|feed_forward|ffn)")
WHOLE_STEP_CONNECTOR = "NixlConnector"
"""Others may take a layer's cache to be complete when its attention returns for the first half."""
NOT_BESIDE_OVERLAP = (
    "compilation_config.cudagraph_copy_inputs", "enable_lora", "enable_return_routed_experts",
    "kv_offloading_size", "kv_sharing_fast_prefill", "offload_group_size",
)  # fmt: skip
"""Each keeps one state for a step, which the first half would change under the second."""
SPARSE_KEYS = ("index_topk", "sparse_attention_config")
"""In the config of a model with sparse attention."""


class Traits(NamedTuple):
    """Of a model. Each is true only if it is known to be."""

    is_hybrid: bool = False
    has_window: bool = False
    is_encoder_decoder: bool = False
    is_sparse: bool = False


def speculates(given: Fields) -> bool:
    return bool(chosen(given, "speculative_config") or chosen(given, "spec_method"))


def online_quantisation() -> ConfigError:
    return ConfigError(
        "AFD cannot quantise experts while loading them. Use a checkpoint that is already "
        "quantised, and drop --quantization."
    )


def no_layer_left() -> ConfigError:
    return ConfigError("--resident-layers leaves no layer for FFN ranks. Lower it, or say all.")


def draft_has_experts() -> ConfigError:
    return ConfigError(
        "This draft model has routed experts, and FFN ranks serve those only for MTP. Use MTP, "
        "n-gram speculation or a dense draft model."
    )


def refuse_beside_overlap(given: Fields, model: Traits, backend: str) -> None:
    """With --enable-dbo."""
    connector, drafts = chosen(given, "kv_transfer_config.kv_connector"), speculates(given)
    limited = {
        "npu": {"speculation or sparse attention on Ascend": drafts or model.is_sparse},
        "gpu": {
            "speculation, sparse attention or a hybrid model on this vLLM's GPU runner": (
                not has_runner_v1() and (drafts or model.is_sparse or model.is_hybrid)
            )
        },
    }
    obstacles = {
        **{spelt(name): chosen(given, name) for name in NOT_BESIDE_OVERLAP},
        "pooling or encoder-decoder models": given.get("runner") == "pooling"
        or model.is_encoder_decoder,
        f"{connector}, or any KV connector but {WHOLE_STEP_CONNECTOR}": connector
        not in (None, WHOLE_STEP_CONNECTOR),
        "speculative decoding on a hybrid model": drafts and model.is_hybrid,
        "speculative decoding beside sparse attention": drafts and model.is_sparse,
        **limited.get(backend, {}),
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ConfigError(f"--enable-dbo does not work with {obstacle}. Drop the flag.")


def refuse_offloading(given: Fields) -> None:
    """On an accelerator. vLLM would copy the experts' placeholders, which hold no data."""
    for size, field in (
        ("cpu_offload_gb", "cpu_offload_params"),
        ("offload_group_size", "offload_params"),
    ):
        names = given.get(field) or []
        names = [names] if isinstance(names, str) else names
        if chosen(given, size) and (not names or any(map(HOLDS_EXPERTS.fullmatch, names))):
            raise ConfigError(
                "vLLM cannot offload the experts, which FFN ranks hold. Name other weights with "
                f"{spelt(field)}, or use --ffn-devices cpu and --resident-experts."
            )


def refuse_gpu_flags(given: Fields) -> None:
    """On the portable CPU platform, where vLLM would find out only in a worker."""
    switches = "kv_offloading_size", "offload_group_size", "use_replayssm"
    flags = [spelt(name) for name in switches if chosen(given, name)]
    if (load_format := given.get("load_format")) in STRAIGHT_TO_GPU:
        flags.append(f"--load-format {load_format}")
    if flags:
        raise ConfigError(f"{flags[0]} needs a GPU, and this server runs on the CPU. Drop it.")


def lacks(feature: str) -> ConfigError:
    return ConfigError(
        f"The portable CPU platform has no {feature}. Use a GPU, or vLLM's own CPU build."
    )


def refuse_what_the_cpu_lacks(given: Fields, model: Traits) -> None:
    method = chosen(given, "speculative_config.method") or chosen(given, "spec_method")
    cache, drafts = chosen(given, "kv_cache_dtype"), speculates(given)
    missing = {
        f"{cache} KV cache": cache,
        # vLLM also takes each model's own name for MTP.
        f"speculative decoding by {method}": method and not re.search("^ngram$|mtp$", str(method)),
        "speculative decoding on a hybrid model": drafts and model.is_hybrid,
        "speculative decoding with this version of vLLM": drafts and not has_runner_v1(),
        "KV connector beside a sliding window": chosen(given, "kv_transfer_config")
        and model.has_window,
        "encoder-decoder attention": model.is_encoder_decoder,
    }
    for feature, wanted in missing.items():
        if wanted:
            raise lacks(feature)
