"""Ends an attention engine in one line when it cannot start because another process has failed.

That process has said why. The engine's own traceback would only bury it.
"""

import multiprocessing
import sys
from collections.abc import Callable
from typing import Any

from afdserve.config import from_additional_config
from afdserve.vllm_plugin.compat import wrap

WORKER_FAILED = "WorkerProc initialization failed"


def _start(original: Callable[..., None], executor: Any, vllm_config: Any, **kwargs: Any) -> None:
    try:
        original(executor, vllm_config, **kwargs)
    except (Exception, KeyboardInterrupt) as error:
        # A forked engine is interrupted when the front end stops it for a sibling's failure.
        is_echo = isinstance(error, KeyboardInterrupt) or str(error).startswith(WORKER_FAILED)
        is_ours = from_additional_config(vllm_config.additional_config) is not None
        if not (is_echo and is_ours and multiprocessing.parent_process()):
            raise
        raise SystemExit(str(error)) from None


def install() -> None:
    # An engine, and a front end that may fork one, have imported it before they load plugins.
    if (module := sys.modules.get("vllm.v1.executor.abstract")) is not None:
        wrap(module.Executor, "__init__", _start)
