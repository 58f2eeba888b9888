"""Additions to an attention server's front end, which never hears from the exchange itself.

Its `/metrics` gains the exchange's figures, and the error that clients get when an engine dies
names the shards that nobody serves. Both ask the FFN ranks, as `afd status` does. And
requests that outlast a shutdown get that error, so that the server can exit.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.multiprocess import MultiProcessCollector
from vllm.v1.engine.exceptions import EngineDeadError

from afdserve.config import AfdConfig
from afdserve.exchange.control.messages import SERVER_ID
from afdserve.monitor.metrics import Scrape, attention_metrics
from afdserve.monitor.status import read_status
from afdserve.vllm_plugin.compat import moved, wrap

METRICS_ROUTE = "vllm.entrypoints.serve.instrumentator.metrics"
_config: AfdConfig


@functools.cache
def _cause_of_death() -> str:
    """A front end whose engine died does not recover, so asking once is enough."""
    shards = ", ".join(f"shard {shard}" for shard in read_status(_config).unserved_shards)
    return shards and f"No FFN rank serves {shards} of the experts. Restart it and this server. "


def _engine_dead(original: Callable[..., None], self: Exception, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.args = (f"{_cause_of_death()}{self.args[0]}", *self.args[1:])
    if message := getattr(self, "CLIENT_MESSAGE", None):  # What clients of vLLM 0.35 get instead.
        vars(self)["CLIENT_MESSAGE"] = f"{_cause_of_death()}{message}"


def _shutdown(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM cancels the task that would fail these requests, then waits for their connections."""
    original(self, *args, **kwargs)
    task = getattr(self, "output_handler", None)
    if task and not task.get_loop().is_closed() and self.output_processor.has_unfinished_requests():
        fail = self.output_processor.propagate_error
        task.get_loop().call_soon_threadsafe(fail, EngineDeadError())


def _registry(original: Callable[[], Any]) -> Any:
    registry = original()
    if registry is REGISTRY:
        registry.register(_SCRAPE)
    return registry


def _collect_processes(original: Callable[[Any], Any], self: Any) -> list[Any]:
    """With several API servers, each scrape makes a new registry around this collector."""
    return [*original(self), *_SCRAPE.collect()]


_SCRAPE = Scrape(lambda: attention_metrics(read_status(_config), os.environ[SERVER_ID]))


def install(config: AfdConfig) -> None:
    global _config
    _config = config
    wrap(EngineDeadError, "__init__", _engine_dead)
    if moved.is_api_server():
        wrap(importlib.import_module(METRICS_ROUTE), "get_prometheus_registry", _registry)
        wrap(MultiProcessCollector, "collect", _collect_processes)
        wrap(importlib.import_module("vllm.v1.engine.async_llm").AsyncLLM, "shutdown", _shutdown)
