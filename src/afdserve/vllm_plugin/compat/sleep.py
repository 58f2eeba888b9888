"""Refuses sleep in an attention server's front end.

The engine aborts its requests and pauses before it asks the worker, and would stay paused after the
worker's refusal. Level 0 is only that pause, and touches no weights.
"""

from collections.abc import Callable
from typing import Any

from afdserve.config import from_additional_config
from afdserve.vllm_plugin.compat import wrap
from afdserve.vllm_plugin.weight_guard import STOP, refusal


def _sleep(
    original: Callable[..., Any], self: Any, level: int = 1, *args: Any, **kwargs: Any
) -> Any:
    if level > 0 and from_additional_config(self.vllm_config.additional_config) is not None:
        raise refusal("sleep", STOP)
    return original(self, level, *args, **kwargs)


def install() -> None:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

    for engine in (AsyncLLM, LLMEngine):
        wrap(engine, "sleep", _sleep)
