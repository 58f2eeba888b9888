"""What a built model says about its experts: the layers, and the identity both sides compare."""

from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from afdserve.errors import ConfigError
from afdserve.exchange.control.fingerprint import fingerprint
from afdserve.exchange.control.messages import MAX_LAYERS, Identity
from afdserve.vllm_plugin.command_lines import SEEDED_FORMAT
from afdserve.vllm_plugin.compat import hook

Layer = TypeVar("Layer", bound=RoutedExperts)


def served_draft(vllm_config: VllmConfig) -> ModelConfig | None:
    """The draft model whose expert layers FFN ranks hold. They follow the model's own."""
    speculation = vllm_config.speculative_config
    if speculation is None or speculation.method != "mtp":
        return None
    return speculation.draft_model_config if speculation.draft_model_config.is_moe else None


def has_experts(model: nn.Module) -> bool:
    return any(isinstance(module, RoutedExperts) for module in model.modules())


def expert_layers(model: nn.Module, kind: type[Layer]) -> list[Layer]:
    """The model's expert layers in order, provided that the seam replaced every one."""
    layers = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    escaped = sorted({type(layer).__name__ for layer in layers if not isinstance(layer, kind)})
    if escaped or not layers:
        how = f"its own {', '.join(escaped)}" if escaped else "code of its own"
        raise ConfigError(
            f"{type(model).__name__} computes its experts with {how}, not with vLLM's "
            "RoutedExperts, so they cannot be split off. Serve it with plain vLLM."
        )
    return layers


def _files(load: LoadConfig, model: ModelConfig) -> list[Path]:
    loader = get_model_loader(load)
    if isinstance(loader, DefaultModelLoader):
        files = hook(loader, "_prepare_weights")(model.model, None, model.revision, True, None)[1]
    else:
        files = list(Path(model.model).glob("*.safetensors"))
    if not files:
        raise ConfigError(
            f"--load-format {load.load_format} gives no files to fingerprint, so the two sides "
            "could not check that they hold the same weights. Load from a local folder."
        )
    return list(map(Path, files))


def _checkpoint(vllm_config: VllmConfig) -> str:
    load, models = vllm_config.load_config, [vllm_config.model_config]
    if load.load_format in ("dummy", SEEDED_FORMAT):
        return f"{load.load_format} weights"
    if (draft := served_draft(vllm_config)) and draft.model != models[0].model:
        models.append(draft)
    return " and ".join(fingerprint(_files(load, model)) for model in models)


def identify(vllm_config: VllmConfig, layers: list[Layer]) -> Identity:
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
    return Identity(
        checkpoint=_checkpoint(vllm_config),
        dtype=str(vllm_config.model_config.dtype).removeprefix("torch."),  # type: ignore[arg-type]
        quantization=vllm_config.model_config.quantization,
        hidden_size=hidden_size,
        experts=experts,
        top_k=top_k,
        layers=tuple(layer.layer_name for layer in layers),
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
        raise ConfigError(
            "AFD cannot quantise experts while loading them. Use a checkpoint that is already "
            "quantised, and drop --quantization."
        )
