"""Shims: what differs between vLLM versions, and what the plugin wraps for want of a hook.

Each is idempotent, goes through `hook` so that a vLLM without its target is named in an error,
and leaves behaviour unchanged unless AFD or the portable CPU platform is in use.
"""

import contextlib
import functools
import os
import re
import traceback
from collections.abc import Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from afdserve.errors import AfdError, ConfigError
from afdserve.logs import log

TESTED_VERSIONS = ("0.26.0", "0.35.0", "0.36.0")
"""The first is the one to recommend: vllm-ascend needs it."""
WARNED = "AFD_VERSION_WARNED"
"""Inherited by the processes of a server, so that only the first of them warns."""


def is_tested() -> bool:
    return version("vllm").split("+")[0] in TESTED_VERSIONS


def check_version() -> None:
    if not is_tested() and WARNED not in os.environ:
        os.environ[WARNED] = "1"
        tested = ", ".join(TESTED_VERSIONS)
        log.warning("afdserve is tested with vLLM %s, but this is %s.", tested, version("vllm"))


def has_runner_v1() -> bool:
    """True for 0.26. It does not import vLLM."""
    folders = getattr(find_spec("vllm"), "submodule_search_locations", ())
    return any(Path(folder, "v1/worker/gpu_model_runner.py").exists() for folder in folders)


def same_runner_environment() -> dict[str, str]:
    """What puts a plain vLLM server on the model runner that AFD uses, for comparing the two."""
    return {"VLLM_USE_V2_MODEL_RUNNER": "0"} if has_runner_v1() else {}


def missing(what: str) -> ConfigError:
    return ConfigError(
        f"vLLM {version('vllm')} has no {what}, which afdserve needs. "
        f"Install vllm=={TESTED_VERSIONS[0]}."
    )


@contextlib.contextmanager
def importing_vllm() -> Iterator[None]:
    """Turns our own failed import from vLLM into `missing`. vLLM's own failures pass through."""
    try:
        yield
    except ImportError as error:
        callers = [
            frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__)
        ]
        importer = [name for name in callers if not name.startswith("importlib")][-1]
        if not importer.startswith("afdserve.") or (error.name or "").split(".")[0] != "vllm":
            raise
        names = re.findall(r"cannot import name '(\w+)'", str(error))
        raise missing(".".join([str(error.name), *names])) from error


@contextlib.contextmanager
def validating(model: str) -> Iterator[None]:
    """Turns vLLM's objection to a model or its flags into one line."""
    try:
        yield
    except AfdError:
        raise
    except Exception as error:
        log.debug("vLLM's traceback:", exc_info=True)
        text = (
            str(error) or f"its check `{traceback.extract_tb(error.__traceback__)[-1].line}` fails"
        )
        # Pydantic puts its count of errors first, and every argument of the configuration last.
        reason = " ".join(text.split(" [type=")[0].split("Value error, ")[-1].split()).rstrip(".")
        raise ConfigError(
            f"vLLM cannot set up {model}: {reason}. Check the model's name and flags."
        ) from None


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
