"""Divides an attention device's spare memory between the KV cache and resident experts."""

from typing import Any

from afdserve.attention.exchange import Exchange
from afdserve.logs import log
from afdserve.vllm_plugin.compat import moved
from afdserve.vllm_plugin.devices import support_for

KV_SHARE = 1 / 8
"""Of the spare memory, what `auto` leaves to the KV cache even if one request needs less."""
KV_MARGIN = 1.05
"""Over one request of the longest context, for blocks that vLLM pads or keeps for itself."""


def keep_experts(worker: Any, exchange: Exchange, for_kv: int) -> int:
    """`for_kv` is what vLLM would give its KV cache. Returns what that gets after the experts."""
    room = exchange.config.resident_experts
    fixed = worker.cache_config.kv_cache_memory_bytes is not None
    if fixed:
        spare = support_for().spare_beside_kv_cache(worker) if room.is_auto else None
    else:
        least = KV_MARGIN * moved.request_cache_bytes(worker)
        spare = for_kv - int(max(least, KV_SHARE * for_kv) if room.is_auto else least)
    taken = exchange.keep_experts(spare)
    if taken and not fixed:
        for_kv -= taken
        log.info("The KV cache gets the other %.2f GiB.", for_kv / 2**30)
    return for_kv
