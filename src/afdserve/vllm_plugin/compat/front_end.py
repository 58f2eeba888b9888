"""Additions to an attention server's front end, which never hears from the exchange itself.

It gains `/afd/ready`, its `/metrics` gains the exchange's figures, and the error that clients get
when an engine dies names the shards that were not served. And requests that outlast a shutdown
get that error, so that the server can exit.
"""

import asyncio
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import REGISTRY, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from starlette.requests import Request
from starlette.responses import JSONResponse
from vllm.v1.engine.exceptions import EngineDeadError

from afdserve.config import AfdConfig
from afdserve.exchange.control.messages import SERVER_ID
from afdserve.monitor.metrics import Scrape, attention_metrics
from afdserve.monitor.server import cause_of_unreadiness, server_status
from afdserve.monitor.status import read_status
from afdserve.vllm_plugin.compat import moved, wrap

METRICS_ROUTE = "vllm.entrypoints.serve.instrumentator.metrics"
_config: AfdConfig


@functools.cache
def _cause_of_death() -> str:
    """A front end whose engine died does not recover, so asking once is enough."""
    unserved = read_status(_config).of_server(os.environ[SERVER_ID]).problems()
    shards = ", ".join(f"shard {shard}" for shard in sorted(unserved))
    said = "".join(f"{lines[0]} " for lines in unserved.values() if lines)
    fix = "Restart it and this server."
    return shards and f"No FFN rank serves {shards} of the experts. {said}{fix} "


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


def _metrics() -> Iterator[Metric]:
    server = os.environ[SERVER_ID]
    return attention_metrics(server_status(_config, server), server)


async def _ready(request: Request) -> JSONResponse:
    if request.app.state.engine_client.errored:
        cause = f"{await asyncio.to_thread(_cause_of_death)}An engine has died."
    else:
        cause = await asyncio.to_thread(cause_of_unreadiness, _config, os.environ[SERVER_ID])
    return JSONResponse({"ready": not cause, "cause": cause or None}, 503 if cause else 200)


def _attach_routes(original: Callable[[Any], None], app: Any) -> None:
    app.add_api_route("/afd/ready", _ready)
    original(app)


_SCRAPE = Scrape(_metrics)


def install(config: AfdConfig) -> None:
    global _config
    _config = config
    wrap(EngineDeadError, "__init__", _engine_dead)
    if moved.is_api_server():
        wrap(importlib.import_module(METRICS_ROUTE), "get_prometheus_registry", _registry)
        wrap(importlib.import_module(METRICS_ROUTE), "attach_router", _attach_routes)
        wrap(MultiProcessCollector, "collect", _collect_processes)
        wrap(importlib.import_module("vllm.v1.engine.async_llm").AsyncLLM, "shutdown", _shutdown)
