"""Shims: what differs between vLLM versions, and what the plugin wraps for want of a hook.

Each is idempotent, goes through `hook` so that a vLLM without its target is named in an error,
and leaves behaviour unchanged unless AFD or the portable CPU platform is in use.
"""

import functools
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from afdserve.errors import ConfigError
from afdserve.logs import log

TESTED_VERSIONS = ("0.26.0", "0.35.0")
"""The first is the one to recommend: it has also run on a GPU, and vllm-ascend needs it."""


@functools.cache
def check_version() -> None:
    installed = version("vllm")
    if installed.split("+")[0] not in TESTED_VERSIONS:
        log.warning(
            "afdserve is tested with vLLM %s, and this is %s.",
            " and ".join(TESTED_VERSIONS),
            installed,
        )


def same_runner_environment() -> dict[str, str]:
    """What puts a plain vLLM server on the model runner that AFD uses, for comparing the two."""
    return {"VLLM_USE_V2_MODEL_RUNNER": "0"} if version("vllm").startswith("0.26") else {}


def missing(what: str) -> ConfigError:
    return ConfigError(
        f"vLLM {version('vllm')} has no {what}, which afdserve needs. "
        f"Install vllm=={TESTED_VERSIONS[0]}."
    )


def hook(owner: Any, name: str) -> Any:
    """`owner.name`, which the plugin cannot work without."""
    if not hasattr(owner, name):
        raise missing(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)


def replace(owner: Any, name: str, value: Any) -> None:
    hook(owner, name)
    setattr(owner, name, value)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], *, static: bool = False) -> None:
    """Make `owner.name(*args)` call `wrapper(original, *args)`, once however often it is asked."""
    original = hook(owner, name)
    if getattr(original, "afd_wrapper", None) == wrapper:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    wrapped.afd_wrapper = wrapper  # type: ignore[attr-defined]
    setattr(owner, name, staticmethod(wrapped) if static else wrapped)
