"""Has vLLM's default loader take a quantised checkpoint's weights from `Checkpoint`."""

import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from afdserve.vllm_plugin.compat import hook, replace, wrap
from afdserve.vllm_plugin.quantised.checkpoint import Checkpoint
from afdserve.vllm_plugin.quantised.model_config import hidden_scheme
from afdserve.vllm_plugin.quantised.scheme import Scheme

Weights = Iterator[tuple[str, torch.Tensor]]


def files_of(loader: DefaultModelLoader, source: Any) -> list[Path]:
    where = source.model_or_path, source.subfolder, source.revision
    choice = source.fall_back_to_pt, source.allow_patterns_overrides
    return list(map(Path, hook(loader, "_prepare_weights")(*where, *choice)[1]))


def _weights(loader: DefaultModelLoader, scheme: Scheme, source: Any) -> Weights:
    for name, weight in Checkpoint(files_of(loader, source), scheme):
        yield source.prefix + name, weight


def _all_weights(
    original: Callable[..., Weights], loader: DefaultModelLoader, config: Any, model: nn.Module
) -> Weights:
    # A draft model's expert layers are built like those of the model that it drafts for.
    if scheme := hidden_scheme(config) or hidden_scheme(get_current_vllm_config().model_config):
        replace(loader, "_get_weights_iterator", functools.partial(_weights, loader, scheme))
        loader.counter_before_loading_weights = time.perf_counter()  # For its log.
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):  # `Checkpoint` may leave out one that is zero.
                parameter.data.zero_()
    return original(loader, config, model)


def read_quantised_checkpoints() -> None:
    """Call in each process that loads a model on the CPU."""
    wrap(DefaultModelLoader, "get_all_weights", _all_weights)
