"""How an attention device's spare memory is divided between the KV cache and resident experts."""

from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.v1.worker.gpu_worker import Worker

from afdserve.config import parse_config
from afdserve.vllm_plugin.attention.memory import keep_experts

SPARE = 8000


def divide(room, request_bytes, wanted):
    """What the experts are offered, and what the KV cache then gets."""
    layers = {"only": SimpleNamespace(max_memory_usage_bytes=lambda config: request_bytes)}
    asking = {name: lambda: layers for name in dir(Worker) if name.startswith("get_kv_cache")}
    cache = SimpleNamespace(kv_cache_memory_bytes=None)
    worker = SimpleNamespace(vllm_config=None, cache_config=cache, **asking)
    exchange = mock.Mock(config=parse_config({"resident_experts": room}))
    exchange.keep_experts.side_effect = lambda spare: max(min(spare, wanted), 0)
    for_kv = keep_experts(worker, exchange, SPARE)
    return exchange.keep_experts.call_args.args[0], for_kv


@pytest.mark.parametrize(
    ("room", "request_bytes", "wanted", "division"),
    [
        pytest.param("auto", 100, 10**6, (7000, 1000), id="an eighth at least"),
        pytest.param("auto", 4000, 10**6, (3800, 4200), id="one request at least"),
        pytest.param("auto", 100, 500, (7000, 7500), id="all that the experts leave"),
        pytest.param("auto", 10_000, 500, (-2500, SPARE), id="no room"),
        pytest.param("90%", 100, 7800, (7895, 200), id="a given room may take the eighth"),
    ],
)
def test_the_kv_cache_keeps(room, request_bytes, wanted, division):
    assert divide(room, request_bytes, wanted) == division
