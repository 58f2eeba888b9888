"""What the plugin does differently by device: the part of a back end that needs vLLM."""

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from afdserve.config import AfdConfig, Device


class DeviceSupport(ABC):
    """The methods are in the order of their calls: by a front end, its worker, and an FFN rank."""

    backend: ClassVar[str]
    """As `Accelerators` names it."""
    has_vllm_experts: ClassVar[bool] = False
    """Whether vLLM's expert kernels, and so its quantisations, run here."""
    has_graphs: ClassVar[bool] = False
    """Whether vLLM captures device graphs here."""
    compiled_is_graph: ClassVar[bool] = False
    """Whether a step under torch.compile counts as a graph's, for want of device graphs."""
    cuts_requests: ClassVar[bool] = True
    """Whether attention here can take a prefill in two halves of one step."""

    @abstractmethod
    def adjust_arguments(self, args: Any, config: AfdConfig) -> None:
        """An attention server's `EngineArgs`, before vLLM validates them."""

    def check_offloading(self, args: Any) -> None:  # noqa: B027
        """Where vLLM can offload weights to the host."""

    def adjust_config(self, vllm_config: VllmConfig, config: AfdConfig) -> None:  # noqa: B027
        """After vLLM validated."""

    def check_micro_batches(self, vllm_config: VllmConfig) -> None:  # noqa: B027
        """Once --enable-dbo has passed the refusals."""

    def before_init_device(self, worker: Any) -> None:  # noqa: B027
        """Before vLLM's worker claims its device."""

    @abstractmethod
    def prepare_model(self, model: torch.nn.Module, worker: Any) -> None:
        """Once the model is built with the seam, and before weights load."""

    def size_kv_cache(self, worker: Any) -> None:  # noqa: B027
        """Once the FFN ranks are connected, and before vLLM measures the free memory."""

    def spare_beside_kv_cache(self, worker: Any) -> int:
        """After vLLM's dummy run: the device memory that a KV cache of a given size leaves."""
        return 0

    def build_half(
        self, build: Callable[[Any], Any], half: Any, tokens: range, requests: slice
    ) -> Any:
        """A half's attention metadata. In `half`, only vLLM's own fields have been cut."""
        return build(half)

    def begin_turn(self, whole: Any, tokens: slice) -> None:  # noqa: B027
        """A half begins or resumes, under its copy of the forward context `whole`."""

    @abstractmethod
    def open(self, device: Device) -> torch.device:
        """Make it the FFN rank's device."""

    def prepare_ffn_rank(self, vllm_config: VllmConfig) -> None:  # noqa: B027
        """Once vLLM's parallel groups exist, and before the model is built."""


@functools.cache
def support_for(device_type: str | None = None) -> DeviceSupport:
    """By default that of vLLM's platform."""
    name = device_type or current_platform.device_type
    support: DeviceSupport = importlib.import_module(f"{__name__}.{name}").Support()
    return support
