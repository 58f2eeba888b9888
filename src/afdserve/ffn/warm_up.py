"""Makes the executor that suits a device, ready to serve."""

from collections.abc import Callable, Sequence

import torch

from afdserve.backends import backend_of
from afdserve.exchange.control.messages import Identity
from afdserve.experts.bank import ExpertLayer
from afdserve.ffn.executor import EagerExecutor, Executor


def ready_executor(
    layers: Sequence[ExpertLayer],
    experts: Sequence[int],
    identity: Identity,
    device: torch.device,
    before_capture: Callable[[], None] = lambda: None,
) -> Executor:
    """`before_capture` runs once every kernel has run, if graphs are then captured."""
    if not backend_of(device).graphs:
        return EagerExecutor(layers, experts, device)
    from afdserve.ffn.cuda_executor import CudaExecutor

    executor = CudaExecutor(layers, experts, identity, device)
    with torch.inference_mode():
        executor.warm_up()
        before_capture()
        executor.capture()
    return executor
