"""One line for a checkpoint whose tensors do not fit an attention rank's model."""

import functools
import re
from collections.abc import Callable
from typing import Any

from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.compat import replace, wrap
from afdserve.vllm_plugin.ffn.misfits import naming_misfits
from afdserve.vllm_plugin.weight_sizes import checking_linear_layers

ABSENT = "not initialized from checkpoint"


def _load_weights(loader: Any, model: Any, config: Any) -> None:
    with naming_misfits(loader, config), checking_linear_layers(model):
        try:
            type(loader).load_weights(loader, model, config)
        except ValueError as error:
            if ABSENT in str(error) and (names := sorted(re.findall(r"'([^']+)'", str(error)))):
                raise ConfigError(
                    f"{config.model} lacks {len(names)} of the model's weights, such as "
                    f"{names[0]}. Download it again, and check that config.json belongs to it."
                ) from None
            raise


def _load_model(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    replace(loader, "load_weights", functools.partial(_load_weights, loader))
    return original(loader, *args, **kwargs)


def name_faulty_weights() -> None:
    """Call before the worker loads its model."""
    wrap(BaseModelLoader, "load_model", _load_model)
