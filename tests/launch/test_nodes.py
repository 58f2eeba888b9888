"""A tensor-parallel group that spans hosts needs only this host's part of its devices here."""

from types import SimpleNamespace

import pytest
from vllm.config import ParallelConfig

from afdserve.config import parse_config
from afdserve.errors import ConfigError
from afdserve.vllm_plugin.devices import accelerator, support_for


def test_sixteen_ranks_on_two_hosts_take_eight_cards_each(monkeypatch):
    platform = SimpleNamespace(device_id_to_physical_device_id=int)
    monkeypatch.setattr(accelerator, "current_platform", platform)
    parallel = ParallelConfig(tensor_parallel_size=16, nnodes=2, distributed_executor_backend="mp")
    vllm_config = SimpleNamespace(parallel_config=parallel)
    adjust = support_for("cuda").adjust_config
    adjust(vllm_config, parse_config({"attention_devices": list(range(8))}))
    assert parallel.assigned_physical_gpu_ids == list(range(8))
    with pytest.raises(ConfigError, match="7 devices for 8 ranks"):
        adjust(vllm_config, parse_config({"attention_devices": list(range(7))}))
