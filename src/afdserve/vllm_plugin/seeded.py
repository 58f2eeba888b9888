"""`--load-format afd_seeded`: random weights that every process draws alike, for benchmarks.

vLLM's dummy weights differ between a split and an unsplit model, and are so small that all tokens
pick the same experts. These depend only on the parameter's name and the expert's number.
"""

import zlib
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from afdserve.vllm_plugin import SEEDED_FORMAT


def _draw(name: str, target: torch.Tensor) -> None:
    if not target.is_floating_point():
        return
    if target.dim() < 2 or "scale" in name:
        target.fill_(0.0 if "bias" in name else 1.0 if "scale" not in name else 0.02)
        return
    generator = torch.Generator(target.device).manual_seed(zlib.crc32(name.encode()))
    # Large embeddings keep tokens distinct through the layers, and so the routing varied.
    spread = 1.0 if "embed" in name or target.itemsize == 1 else 0.3 * target.shape[-1] ** -0.5
    target.copy_(torch.randn(target.shape, generator=generator, device=target.device) * spread)


@register_model_loader(SEEDED_FORMAT)
class SeededLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        for name, parameter in model.named_parameters():
            if parameter.is_meta:
                continue
            module = model.get_submodule(name.rpartition(".")[0])
            if isinstance(module, RoutedExperts) and parameter.dim() == 3:
                held = getattr(module, "held", range(len(parameter)))
                for expert, weights in zip(held, parameter.data, strict=True):
                    _draw(f"{name}.{expert}", weights)
            else:
                _draw(name, parameter.data)
