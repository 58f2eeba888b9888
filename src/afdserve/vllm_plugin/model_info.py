"""What a built model says about its experts: the layers, and the identity both sides compare."""

import dataclasses
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from afdserve.config import MAX_NAME
from afdserve.errors import ConfigError
from afdserve.exchange.control.fingerprint import Held, fingerprint
from afdserve.exchange.control.messages import MAX_LAYERS, Identity
from afdserve.vllm_plugin.choices.combinations import no_layer_left, online_quantisation
from afdserve.vllm_plugin.command_lines import SEEDED_FORMAT
from afdserve.vllm_plugin.compat import hook
from afdserve.vllm_plugin.quantised.model_config import stored_scheme
from afdserve.vllm_plugin.quantised.scheme import Scheme

Layer = TypeVar("Layer", bound=RoutedExperts)
FEWEST_BITS = 2
EXPERT_SETTINGS = (
    "activation", "has_bias", "apply_router_weight_on_input", "swiglu_limit", "swiglu_alpha",
    "swiglu_beta", "activation_situ_beta", "activation_situ_linear_beta", "qat_activation_key",
)  # fmt: skip
"""What vLLM's layer computes by, besides its weights. The last three came after vLLM 0.26."""
QUANTISATION_KEYS = {
    "activation_scheme", "actorder", "bits", "block_structure", "checkpoint_format", "desc_act",
    "dynamic", "group_size", "num_bits", "quant_algo", "scale_fmt", "strategy", "sym", "symmetric",
    "type", "weight_block_size", "zero_point",
}  # fmt: skip
"""Those that say how numbers are stored and rounded. Others say which modules are quantised."""
QUANTISED_SIDES = ("weights", "input_activations", "output_activations")
RESIDENT_MARK = "afd_is_resident"


def served_draft(vllm_config: VllmConfig) -> ModelConfig | None:
    """The draft model whose expert layers FFN ranks hold. They follow the model's own."""
    speculation = vllm_config.speculative_config
    if speculation is None or speculation.method != "mtp":
        return None
    return speculation.draft_model_config if speculation.draft_model_config.is_moe else None


def has_experts(model: nn.Module) -> bool:
    return any(isinstance(module, RoutedExperts) for module in model.modules())


def resident_layers(model: nn.Module) -> list[RoutedExperts]:
    """The expert layers that attention ranks hold whole, and FFN ranks do not."""
    return [module for module in model.modules() if hasattr(module, RESIDENT_MARK)]


def expert_layers(model: nn.Module, kind: type[Layer]) -> list[Layer]:
    """The layers that FFN ranks hold, in order, provided that the seam replaced every one."""
    resident = resident_layers(model)
    layers = [x for x in model.modules() if isinstance(x, RoutedExperts) and x not in resident]
    escaped = sorted({type(layer).__name__ for layer in layers if not isinstance(layer, kind)})
    if escaped or not (layers or resident):
        how = f"its own {', '.join(escaped)}" if escaped else "code of its own"
        raise ConfigError(
            f"{type(model).__name__} computes its experts with {how}, not with vLLM's "
            "RoutedExperts, so they cannot be split off. Serve it with plain vLLM."
        )
    return layers


def _files(load: LoadConfig, model: ModelConfig) -> list[Path]:
    """Loaders that stream or convert weights read the same safetensors files as the default."""
    loader = get_model_loader(load)
    if not isinstance(loader, DefaultModelLoader):
        plain = {"load_format": "safetensors", "model_loader_extra_config": {}}
        loader = DefaultModelLoader(dataclasses.replace(load, **plain))
    try:
        files = hook(loader, "_prepare_weights")(model.model, None, model.revision, True, None)[1]
    except (RuntimeError, OSError) as error:
        raise ConfigError(
            f"--load-format {load.load_format} finds no whole set of weight files for "
            f"{model.model} ({' '.join(str(error).split())}). Both sides fingerprint them, so "
            "give a hub name or a local folder that has them."
        ) from None
    return list(map(Path, files))


def _checkpoint(vllm_config: VllmConfig, layers: list[Layer]) -> str:
    load, models = vllm_config.load_config, [vllm_config.model_config]
    if load.load_format in ("dummy", SEEDED_FORMAT):
        return f"{load.load_format} weights"
    if (draft := served_draft(vllm_config)) and draft.model != models[0].model:
        models.append(draft)
    moe = layers[0].moe_config
    width = min(layer.moe_config.intermediate_size for layer in layers)
    two_matrices = 2 * moe.num_experts * moe.hidden_dim_unpadded * width
    names = tuple(layer.layer_name for layer in layers)
    held = Held(names, moe.num_experts, two_matrices * FEWEST_BITS // 8, draft is not None)
    files = [path for model in models for path in _files(load, model)]
    return fingerprint(files, held, Path(envs.VLLM_CACHE_ROOT, "afd_fingerprints"))


def _quantisation(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    targets = config.get("targets") or []
    if len(targets) == 1 and str(targets[0]).endswith("Attention"):
        return  # On a GPU, vLLM removes such a group from the config.
    for key, value in config.items():
        if isinstance(value, dict) and "kv_cache" not in key:
            yield from _quantisation(value, f"{key}." if key in QUANTISED_SIDES else prefix)
        elif key in QUANTISATION_KEYS and value:
            yield prefix + key, value


def _settings(scheme: Scheme | None, layers: list[Layer]) -> tuple[tuple[str, str], ...]:
    """Each setting's values, in the order of their layers or of the checkpoint's groups."""
    values = defaultdict(list)
    for layer, name in itertools.product(layers, EXPERT_SETTINGS):
        value = getattr(layer, name, getattr(layer.moe_config, name, None))
        values[name].append(getattr(value, "value", value) or None)
    for name, value in _quantisation(dict(scheme.settings) if scheme else {}):
        values[name] += [value] * (value not in values[name])
    return tuple((name, _brief(values[name])) for name in sorted(values) if any(values[name]))


def _brief(values: list[object]) -> str:
    words = [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
    if len(set(words)) == 1:
        return words[0][:MAX_NAME]
    return f"{' or '.join(sorted(set(words)))[:80]} (order {zlib.crc32(str(words).encode()):08x})"


def identify(vllm_config: VllmConfig, layers: list[Layer]) -> Identity:
    if not layers:
        raise no_layer_left()
    if len(layers) > MAX_LAYERS:
        raise ConfigError(f"{len(layers)} expert layers are more than the limit, {MAX_LAYERS}.")
    shapes = {
        (moe.hidden_dim_unpadded, moe.num_experts, moe.experts_per_token)
        for moe in (layer.moe_config for layer in layers)
    }
    if len(shapes) > 1:
        raise ConfigError(
            f"The model's expert layers differ in (width, experts, top-k): {sorted(shapes)}. "
            "AFD needs them alike; serve it with plain vLLM."
        )
    hidden_size, experts, top_k = shapes.pop()
    scheme = stored_scheme(vllm_config.model_config)
    return Identity(
        checkpoint=_checkpoint(vllm_config, layers),
        dtype=str(vllm_config.model_config.dtype).removeprefix("torch."),  # type: ignore[arg-type]
        quantization=scheme.method if scheme else None,
        hidden_size=hidden_size,
        experts=experts,
        top_k=top_k,
        layers=tuple(layer.layer_name for layer in layers),
        settings=_settings(scheme, layers),
    )


def with_own_loader(layer: RoutedExperts, *arguments: Any) -> list[Any]:
    """The parameters that the quantisation method loads itself, before or instead of the layer.

    Those among the `arguments` that built the layer, such as a routing bias, are the model's.
    """
    return [
        parameter
        for parameter in layer.parameters(recurse=False)
        if getattr(parameter, "weight_loader", layer.weight_loader) != layer.weight_loader
        and not any(parameter is argument for argument in arguments)
    ]


def refuse_online_quantization(layer: RoutedExperts) -> None:
    if getattr(layer.quant_method, "uses_meta_device", False):
        raise online_quantisation()
