"""Dual-batch overlap: the model runs twice, on two halves that take turns at the seam.

Only one half runs at a time, and both use one stream. So when a half has dispatched a layer, the
other half's attention is queued before the first one's combine, and fills its wait.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, override_forward_context

from afdserve.backends import backend_of
from afdserve.vllm_plugin.compat.shared_state import Restore, shared_state


class Halves(NamedTuple):
    """One layer's attention metadata for a split step. The second half begins at token `cut`."""

    cut: int
    metadata: tuple[Any, Any]


class MicroBatchSwitch:
    """Runs two functions, the second on a helper thread, passing control at each `switch`."""

    def __init__(self) -> None:
        self.current = 0
        self.put_aside: Callable[[], list[Restore]] = list
        """Saves what the current half has in places that both halves use."""
        self._running = [False, False]
        self._may_run = [threading.Semaphore(0), threading.Semaphore(0)]
        # One lasting thread, so that its cuBLAS handle exists before any capture.
        self._helper = ThreadPoolExecutor(1, "afd-half")

    @property
    def splitting(self) -> bool:
        """Whether a split step is under way."""
        return any(self._running)

    def switch(self) -> None:
        """Let the other half run until it switches or ends. Does nothing in an unsplit step."""
        own = self.current
        if self._running[1 - own]:
            saved = self.put_aside() if self._running[own] else []
            with override_forward_context(None):
                self._hand_over()
                self._may_run[own].acquire()
            for restore in saved:
                restore()

    def _hand_over(self) -> None:
        self.current = 1 - self.current
        self._may_run[self.current].release()

    def run(self, first: Callable[[], Any], second: Callable[[], Any]) -> tuple[Any, Any]:
        def helper() -> Any:
            self._may_run[1].acquire()
            try:
                return second()
            finally:
                self._running[1] = False
                self._hand_over()

        self._running = [True, True]
        future = self._helper.submit(helper)
        try:
            result = first()
        finally:
            self._running[0] = False
            self.switch()
        return result, future.result()


def _like_this_thread(device: torch.device) -> Callable[[], contextlib.ExitStack]:
    """Carries torch's thread-local state to another thread."""
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    bind_stream = backend_of(device).stream_binder()

    def enter() -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(torch.inference_mode(inference))
        stack.enter_context(torch.set_grad_enabled(grad))
        bind_stream()
        return stack

    return enter


class SplittingModel:
    """Stands in for the model, and runs it in halves when a step's metadata comes in `Halves`."""

    def __init__(self, model: torch.nn.Module, switch: MicroBatchSwitch) -> None:
        self.unsplit, self._switch = model, switch
        self._shared_state = shared_state(model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unsplit, name)

    def __call__(self, **inputs: Any) -> Any:
        whole = get_forward_context()
        sample = next(iter(whole.attn_metadata.values()), None) if whole.attn_metadata else None
        if not isinstance(sample, Halves):
            return self.unsplit(**inputs)
        enter = _like_this_thread(inputs["positions"].device)
        sizes = sample.cut, inputs["positions"].shape[-1] - sample.cut
        self._switch.put_aside = lambda: [
            save(sizes[self._switch.current]) for save in self._shared_state
        ]

        def half(index: int, tokens: slice) -> Callable[[], Any]:
            context = dataclasses.replace(
                whole,
                attn_metadata={k: v.metadata[index] for k, v in whole.attn_metadata.items()},
                slot_mapping={k: v[tokens] for k, v in whole.slot_mapping.items()},
                is_padding=None if whole.is_padding is None else whole.is_padding[tokens],
                cudagraph_runtime_mode=CUDAGraphMode.NONE,
            )
            own = {
                name: value[..., tokens] if name == "positions" else value[tokens]
                for name, value in inputs.items()
                if value is not None
            }

            def forward() -> Any:
                with enter(), override_forward_context(context):
                    return self.unsplit(**{**inputs, **own})

            return forward

        outputs = self._switch.run(half(0, slice(sample.cut)), half(1, slice(sample.cut, None)))
        return tree_map(lambda first, second: torch.cat([first, second]), *outputs)
