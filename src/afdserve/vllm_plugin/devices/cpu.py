"""Ranks on the CPU."""

import os
from typing import Any

import torch
from vllm.config import CompilationMode

from afdserve.backends.devices import accelerators_among, cpu_tuning
from afdserve.config import CPU, AfdConfig, Device
from afdserve.errors import ConfigError
from afdserve.vllm_plugin.compat.opaque_moe import make_opaque
from afdserve.vllm_plugin.devices import DeviceSupport


class Support(DeviceSupport):
    backend = CPU
    compiled_is_graph = True

    def adjust_arguments(self, args: Any, config: AfdConfig) -> None:
        os.environ.update(cpu_tuning())

    def prepare_model(self, model: torch.nn.Module, worker: Any) -> None:
        if worker.compilation_config.mode != CompilationMode.NONE:
            make_opaque(model)

    def open(self, device: Device) -> torch.device:
        if accelerators_among([device]):
            raise ConfigError(
                f"The FFN rank was given device {device}, but vLLM runs on the CPU. Check that "
                "vLLM is built for this accelerator, and that VLLM_PLUGINS names its plugin."
            )
        return torch.device(CPU)
