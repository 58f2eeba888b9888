"""Ranks on NVIDIA GPUs, which may share a card."""

from typing import Any

import torch

from afdserve.logs import log
from afdserve.vllm_plugin.compat import moved
from afdserve.vllm_plugin.devices.accelerator import AcceleratorSupport

SHARED_CARD_KV_FRACTION = 0.6
GRAPH_BYTES = 1 << 30
"""Kept free for graphs where the KV cache has a given size, since vLLM then measures none."""


class Support(AcceleratorSupport):
    backend = "gpu"
    has_vllm_experts = True

    def before_init_device(self, worker: Any) -> None:
        cache, config = worker.cache_config, worker.afd_config
        devices = [*config.attention_devices, *config.ffn_devices]
        if any(devices.count(device) > 1 for device in config.attention_devices):
            # vLLM would insist that most of the card is free. The cache is sized below instead.
            worker.afd_utilization = moved.memory_utilization(cache)
            cache.gpu_memory_utilization = min(worker.afd_utilization, 0.01)

    def spare_beside_kv_cache(self, worker: Any) -> int:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(worker.device)
        used = worker.init_snapshot.free_memory - free
        limit = min(total * moved.memory_utilization(worker.cache_config) - used, free)
        activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        return int(limit - activations - GRAPH_BYTES - worker.cache_config.kv_cache_memory_bytes)

    def size_kv_cache(self, worker: Any) -> None:
        """vLLM's profiling assumes that nobody else allocates on the card meanwhile."""
        cache, exchange = worker.cache_config, worker.afd_seam.exchange
        peers = [link.welcome.device_id for link in exchange.links if link.welcome]
        shared = exchange.backend.uuid in peers or hasattr(worker, "afd_utilization")
        if not shared or cache.kv_cache_memory_bytes is not None:
            return
        sharers = max(worker.afd_config.attention_devices.count(worker.device.index), 1)
        free, total = torch.cuda.mem_get_info(worker.device)
        limit = total * getattr(worker, "afd_utilization", moved.memory_utilization(cache))
        cache.kv_cache_memory_bytes = int(min(free * SHARED_CARD_KV_FRACTION / sharers, limit))
        log.info(
            "This GPU is shared, so the KV cache gets %.1f GiB. "
            "--kv-cache-memory-bytes overrides that.",
            cache.kv_cache_memory_bytes / 2**30,
        )
