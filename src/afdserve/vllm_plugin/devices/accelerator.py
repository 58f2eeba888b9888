"""What GPUs and NPUs share: device indices, and graphs that a collective must stay out of."""

from typing import Any

import torch
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform

from afdserve.config import CPU, AfdConfig, Device
from afdserve.errors import ConfigError
from afdserve.exchange.transports import shares_lanes
from afdserve.logs import log
from afdserve.vllm_plugin.choices.combinations import refuse_offloading
from afdserve.vllm_plugin.devices import DeviceSupport

MOE_OP = "vllm::afd_moe"


class AcceleratorSupport(DeviceSupport):
    has_graphs = True

    def adjust_arguments(self, args: Any, config: AfdConfig) -> None:
        if CPU in config.attention_devices:
            raise ConfigError("For attention on the CPU of this host, set AFD_FORCE_CPU=1.")

    def check_offloading(self, args: Any) -> None:
        refuse_offloading(vars(args))

    def adjust_config(self, vllm_config: VllmConfig, config: AfdConfig) -> None:
        if not shares_lanes(config):
            _keep_exchange_out_of_graphs(vllm_config)
        if config.attention_devices:
            _assign_devices(vllm_config, config)

    def prepare_model(self, model: torch.nn.Module, worker: Any) -> None:
        compilation = worker.compilation_config
        if not shares_lanes(worker.afd_config) and compilation.mode != CompilationMode.NONE:
            from afdserve.vllm_plugin.compat.opaque_moe import make_opaque

            make_opaque(model, captured=compilation.cudagraph_mode != CUDAGraphMode.NONE)

    def open(self, device: Device) -> torch.device:
        if device == CPU:
            raise ConfigError(
                f"The FFN rank was given the CPU, but vLLM runs on {current_platform.device_type}. "
                "If VLLM_PLUGINS is set, add afd to it."
            )
        opened = torch.device(current_platform.device_type, int(device))
        current_platform.set_device(opened)
        return opened


def _keep_exchange_out_of_graphs(vllm_config: VllmConfig) -> None:
    compilation = vllm_config.compilation_config
    can_split = compilation.mode == CompilationMode.VLLM_COMPILE and compilation.splitting_ops
    if can_split and MOE_OP not in compilation.splitting_ops:
        compilation.splitting_ops.append(MOE_OP)
    asked = compilation.cudagraph_mode
    if asked != CUDAGraphMode.NONE:
        given = CUDAGraphMode.PIECEWISE if can_split else CUDAGraphMode.NONE
        compilation.cudagraph_mode = given
        if given != asked:
            log.info(
                "The collective connector stays outside graphs, so cudagraph_mode %s becomes %s.",
                asked.name,
                given.name,
            )


def _assign_devices(vllm_config: VllmConfig, config: AfdConfig) -> None:
    """Unlike --device-ids, this lets ranks share a device."""
    parallel = vllm_config.parallel_config
    needed = parallel.data_parallel_size_local * parallel.local_world_size
    if len(config.attention_devices) < needed:
        raise ConfigError(
            f"attention_devices lists {len(config.attention_devices)} devices for {needed} ranks. "
            "Repeat an index to share a device."
        )
    parallel.assigned_physical_gpu_ids = [
        current_platform.device_id_to_physical_device_id(int(device))
        for device in config.attention_devices
    ]
