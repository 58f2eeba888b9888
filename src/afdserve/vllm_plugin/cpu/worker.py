"""vLLM's CPU worker, with the portable kernels in place."""

from typing import Any

from torch import nn
from vllm.config import CompilationMode
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.worker.cpu_worker import CPUWorker

from afdserve.vllm_plugin.choices.combinations import lacks
from afdserve.vllm_plugin.compat import cpu_kernels
from afdserve.vllm_plugin.compat.construction import on_construction
from afdserve.vllm_plugin.compat.opaque_moe import make_opaque
from afdserve.vllm_plugin.compat.ungated import allow_ungated_experts
from afdserve.vllm_plugin.plain_experts import PlainMethod
from afdserve.vllm_plugin.quantised.loader import read_quantised_checkpoints
from afdserve.vllm_plugin.weight_guard import WeightGuard

PORTED_STATE_LAYER = "QwenGatedDeltaNetAttention"


class PortableCpuWorker(WeightGuard, CPUWorker):
    def _inspect(self, model: nn.Module) -> None:
        for module in model.modules():
            if type(module).__name__ == PORTED_STATE_LAYER:
                cpu_kernels.save_no_inner_states(module)
            elif isinstance(module, MambaBase):
                raise lacks(f"{type(module).__name__} layer")
        if self.compilation_config.mode != CompilationMode.NONE:
            make_opaque(model)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        cpu_kernels.install(self.model_runner)
        read_quantised_checkpoints()
        allow_ungated_experts()
        op_registry_oot.setdefault("UnquantizedFusedMoEMethod", PlainMethod)
        with on_construction(self._inspect):
            super().load_model(*args, **kwargs)

    def determine_available_memory(self) -> int:
        if self.compilation_config.mode == CompilationMode.NONE:
            return int(self.cache_config.kv_cache_memory_bytes)  # There is nothing to warm up.
        return int(super().determine_available_memory())
