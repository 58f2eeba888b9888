"""One line for a checkpoint whose tensors do not fit an attention rank's model."""

import re
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from afdserve.errors import AfdError, ConfigError
from afdserve.vllm_plugin.compat import wrap
from afdserve.vllm_plugin.ffn.misfits import Misfits

ABSENT = "not initialized from checkpoint"


def _load_weights(original: Callable[..., None], loader: Any, model: Any, config: Any) -> None:
    misfits = Misfits(loader)
    try:
        original(loader, model, config)
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        if ABSENT in str(error) and (names := sorted(re.findall(r"'([^']+)'", str(error)))):
            raise ConfigError(
                f"{config.model} lacks {len(names)} of the model's weights, such as {names[0]}. "
                "Download it again, and check that config.json belongs to it."
            ) from None
        if isinstance(error, AfdError | torch.OutOfMemoryError):
            raise
        raise misfits.explain(error) or error from None


def name_faulty_weights() -> None:
    """Call before the worker loads its model."""
    wrap(DefaultModelLoader, "load_weights", _load_weights)
