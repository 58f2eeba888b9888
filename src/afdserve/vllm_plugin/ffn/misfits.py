"""Names the file and the tensor behind an error in a model's loader, which names neither."""

import contextlib
import textwrap
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from afdserve.errors import AfdError, ConfigError
from afdserve.exchange.control.fingerprint import FileTensor, file_tensors
from afdserve.logs import log
from afdserve.vllm_plugin.compat import hook
from afdserve.vllm_plugin.quantised.deferred import Deferred
from afdserve.vllm_plugin.quantised.loader import Weights, files_of
from afdserve.vllm_plugin.quantised.matrices import CHECK_FILES, faulty

LONGEST_CAUSE = 400


def briefly(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", LONGEST_CAUSE).rstrip(".:")


class Misfits:
    """Tensors are known by address, since a model may rename, cut and hoard them as it loads."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._seen: list[tuple[range, Any, str]] = []
        if isinstance(loader, DefaultModelLoader):
            self._weights: Callable[[Any], Weights] = hook(loader, "_get_weights_iterator")
            loader._get_weights_iterator = self._noting

    def _noting(self, source: Any) -> Weights:
        for name, weight in self._weights(source):
            start = weight.data_ptr()
            self._seen.append((range(start, start + weight.nbytes), source, name))
            yield name, weight

    def explain(self, error: Exception) -> ConfigError | None:
        """If `error` arose while one of the checkpoint's tensors was being loaded."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for weight in (frame.f_locals.get("loaded_weight") for frame in reversed(frames)):
            if isinstance(weight, torch.Tensor) and (tensor := self._origin(weight)):
                fault = f"of shape {tensor.shape} does not fit the model ({briefly(error)})"
                return faulty(tensor, fault)
        return None

    def _origin(self, weight: torch.Tensor) -> FileTensor | None:
        if isinstance(weight, Deferred):
            return weight.matrices.main
        for addresses, source, name in reversed(self._seen):
            if weight.data_ptr() in addresses:
                tensors = (x for path in files_of(self._loader, source) for x in file_tensors(path))
                return next((x for x in tensors if source.prefix + x.name == name), None)
        return None


@contextlib.contextmanager
def naming_misfits(loader: Any, config: Any, *, is_partial: bool = False) -> Iterator[None]:
    """While `loader` loads the model of `config`, or only some of its experts."""
    misfits = Misfits(loader)
    try:
        yield
    except (AfdError, torch.OutOfMemoryError):
        raise
    except (AssertionError, AttributeError, LookupError, RuntimeError, ValueError) as error:
        log.debug("vLLM's traceback:", exc_info=True)
        failed = f"vLLM cannot load the weights of {config.model} ({briefly(error)})."
        message = str(misfits.explain(error) or f"{failed} {CHECK_FILES}")
        if is_partial and isinstance(error, IndexError | RuntimeError):
            message += " Some loaders can only fill all experts at once: try a single FFN rank."
        raise ConfigError(message) from None
