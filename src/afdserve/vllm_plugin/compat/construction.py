"""A look at a model after vLLM has built it and before any weight is read."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from vllm.model_executor.model_loader import base_loader

from afdserve.vllm_plugin.compat import hook


@contextlib.contextmanager
def on_construction(inspect: Callable[[nn.Module], None]) -> Iterator[None]:
    original = hook(base_loader, "initialize_model")

    def initialize_model(*args: Any, **kwargs: Any) -> nn.Module:
        model: nn.Module = original(*args, **kwargs)
        inspect(model)
        return model

    base_loader.initialize_model = initialize_model
    try:
        yield
    finally:
        base_loader.initialize_model = original
