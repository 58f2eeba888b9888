"""Keeps LoRA off the routed experts, which vLLM would wrap for it like any other layer."""

from collections.abc import Callable
from typing import Any

from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.compat import wrap


def _is_target(original: Callable[..., bool], manager: Any, name: str) -> bool:
    return original(manager, name) and not isinstance(manager.model.get_submodule(name), MoERunner)


def _wrap_layers(original: Callable[..., None], manager: Any) -> None:
    manager.afd_expert_names = set()
    for name, module in manager.model.named_modules():
        if isinstance(module, MoERunner):
            module.moe_config.is_lora_enabled = False
            manager.afd_expert_names.add(name.rpartition(".")[2])
    original(manager)


def _load(original: Callable[..., Any], worker_manager: Any, request: Any) -> Any:
    adapter = original(worker_manager, request)
    experts = worker_manager._adapter_manager.afd_expert_names
    if touched := [name for name in adapter.loras if not experts.isdisjoint(name.split("."))]:
        raise ConfigError(
            f"The adapter {request.lora_name!r} changes routed experts, such as {touched[0]}, and "
            "afdserve keeps those the same for all. Merge it into a checkpoint of its own, or "
            "train it without the experts."
        )
    return adapter


def install() -> None:
    """Call in a worker, before it loads the model."""
    wrap(LoRAModelManager, "_match_target_modules", _is_target)
    wrap(LoRAModelManager, "_create_lora_modules", _wrap_layers)
    wrap(WorkerLoRAManager, "_load_adapter", _load)
