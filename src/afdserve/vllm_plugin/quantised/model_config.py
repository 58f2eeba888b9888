"""A checkpoint's quantisation within vLLM's `ModelConfig`, and how the CPU keeps it from vLLM."""

from collections.abc import Callable
from typing import Any

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.command_lines import SEEDED_FORMAT
from afdserve.vllm_plugin.compat import wrap
from afdserve.vllm_plugin.quantised.scheme import CONFIG_KEYS, Scheme, scheme_of

HIDDEN = "afd_quantization_config"
"""On the Hugging Face config, which travels to the workers."""
RANDOM_FORMATS = ("dummy", SEEDED_FORMAT)
FILE_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor")
"""Load formats for which vLLM's default loader finds the files."""


def _owners(model: Any) -> list[Any]:
    return [model.hf_config, *filter(None, [getattr(model.hf_config, "text_config", None)])]


def hidden_scheme(model: Any) -> Scheme | None:
    """That of a checkpoint which we read ourselves."""
    return scheme_of({}, getattr(model.hf_config, HIDDEN, None))


def stored_scheme(model: Any) -> Scheme | None:
    """The same on every platform."""
    schemes = (scheme_of({k: getattr(x, k, None) for k in CONFIG_KEYS}) for x in _owners(model))
    return hidden_scheme(model) or next(filter(None, schemes), None)


def _hide(verify: Callable[[Any], None], model: Any) -> None:
    if scheme := stored_scheme(model):
        scheme.check()
        setattr(model.hf_config, HIDDEN, dict(scheme.settings))
        for owner in _owners(model):
            for key in CONFIG_KEYS:
                vars(owner).pop(key, None)
        # On such a checkpoint, --quantization only chooses among a GPU's kernels.
        model.quantization = model.model_arch_config.quantization_config = None
    check_cpu_flags(scheme, quantization=model.quantization)
    verify(model)


def check_cpu_flags(
    scheme: Scheme | None, quantization: str | None = None, load_format: str | None = None
) -> None:
    """`scheme` is the checkpoint's."""
    if quantization and not scheme:
        raise ConfigError(
            f"The CPU cannot quantise a model to {quantization} while loading it. Use a "
            "checkpoint that is already quantised, and drop --quantization."
        )
    if scheme and load_format and str(load_format).lower() not in FILE_FORMATS + RANDOM_FORMATS:
        raise ConfigError(
            f"--load-format {load_format} cannot load a quantised checkpoint on the CPU. Drop the "
            "flag."
        )


def check_load_format(vllm_config: Any) -> None:
    scheme = hidden_scheme(vllm_config.model_config)
    check_cpu_flags(scheme, load_format=vllm_config.load_config.load_format)


def hide_from_vllm() -> None:
    """From now on vLLM builds every model unquantised. It has no hook before it picks a method."""
    from vllm.config import ModelConfig

    wrap(ModelConfig, "_verify_quantization", _hide)
