"""`--load-format afd_seeded`: random weights that every process draws alike, for benchmarks.

vLLM's dummy weights differ between a split and an unsplit model, and are so small that all tokens
pick the same experts. These depend only on the parameter's name and the expert's number, and are
the same on every device. Each is copied from one pool of numbers, so loading costs only the copy.
"""

import zlib
from typing import Any

import numpy as np
import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from afdserve.vllm_plugin.command_lines import SEEDED_FORMAT

POOL_SIZE = 2**24 - 3
"""A prime, so that no row repeats in a matrix that goes round the pool several times."""


class Pool:
    def __init__(self) -> None:
        drawn = np.random.default_rng(0).standard_normal(POOL_SIZE, dtype=np.float32)
        self._normal = torch.from_numpy(drawn)
        self._scaled: dict[tuple[float, torch.dtype, torch.device], torch.Tensor] = {}

    def fill(self, name: str, target: torch.Tensor) -> None:
        if not target.is_floating_point():
            return
        if target.dim() < 2 or "scale" in name or "bias" in name:
            target.fill_(0.0 if "bias" in name else 1.0 if "scale" not in name else 0.02)
            return
        # Large embeddings keep tokens distinct through the layers, and so the routing varied.
        unit = "embed" in name or target.itemsize == 1
        spread = 1.0 if unit else 0.3 * max(target.shape[-1], 1) ** -0.5
        key = spread, target.dtype, target.device
        if key not in self._scaled:  # Rounded on the CPU, whose result every device then shares.
            self._scaled[key] = (self._normal * spread).to(target.dtype).to(target.device)
        rest, start = target.view(-1), zlib.crc32(name.encode()) % POOL_SIZE
        while len(rest):
            piece = self._scaled[key][start : start + len(rest)]
            rest[: len(piece)].copy_(piece)
            rest, start = rest[len(piece) :], 0


@register_model_loader(SEEDED_FORMAT)
class SeededLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        pool = Pool()
        for name, parameter in model.named_parameters():
            if parameter.is_meta:
                continue
            module = model.get_submodule(name.rpartition(".")[0])
            if isinstance(module, RoutedExperts) and parameter.dim() == 3:
                held = getattr(module, "held", range(len(parameter)))
                for expert, weights in zip(held, parameter.data, strict=True):
                    pool.fill(f"{name}.{expert}", weights)
            else:
                pool.fill(name, parameter.data)
