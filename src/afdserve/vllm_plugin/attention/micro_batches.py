"""Dual-batch overlap: the model runs twice, on two halves that take turns at the seam.

Only one half runs at a time. So when a half has dispatched a layer, the other half's attention is
queued before the first one's combine, and fills its wait. Both use one stream, unless
`two_streams.py` applies.
"""

import contextlib
import copy
import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map
from vllm.config import CUDAGraphMode
from vllm.forward_context import (
    BatchDescriptor,
    ForwardContext,
    get_forward_context,
    override_forward_context,
)

from afdserve.backends import backend_of
from afdserve.vllm_plugin.attention.two_streams import TwoStreams
from afdserve.vllm_plugin.compat.shared_state import Restore, shared_state
from afdserve.vllm_plugin.devices import support_for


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
        self.on_routed: Callable[[], None] | None = None
        self._running = [False, False]
        self._may_run = [threading.Semaphore(0), threading.Semaphore(0)]
        # One lasting thread, so that its cuBLAS handle exists before any capture.
        self._helper = ThreadPoolExecutor(1, "afd-half")

    @property
    def splitting(self) -> bool:
        """Whether a split step is under way."""
        return any(self._running)

    def routed(self) -> None:
        """Say that the current half has only its dispatch left before it switches."""
        if self.splitting and self.on_routed:
            self.on_routed()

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


@dataclasses.dataclass(frozen=True)
class _HalfBatch(BatchDescriptor):
    """Keys a half's piecewise graphs. They share memory with the other half's, in the order of
    their capture, so they serve only this half of a step of this size."""

    start: int = 0
    whole: BatchDescriptor | None = None


def _changed(context: ForwardContext, **changes: Any) -> ForwardContext:
    """A copy that keeps what a platform has added to the declared fields."""
    context = copy.copy(context)
    vars(context).update(changes)
    return context


def _context_of_half(whole: ForwardContext, tokens: slice, metadata: Any) -> ForwardContext:
    in_pieces = whole.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
    own = _HalfBatch(tokens.stop - tokens.start, start=tokens.start, whole=whole.batch_descriptor)
    return _changed(
        whole,
        attn_metadata=metadata,
        slot_mapping={layer: slots[tokens] for layer, slots in whole.slot_mapping.items()},
        is_padding=None if whole.is_padding is None else whole.is_padding[tokens],
        cudagraph_runtime_mode=CUDAGraphMode.PIECEWISE if in_pieces else CUDAGraphMode.NONE,
        batch_descriptor=own if in_pieces else whole.batch_descriptor,
        moe_layer_index=0,
    )


class SplittingModel:
    """Stands in for the model, and runs it in halves when a step's metadata comes in `Halves`."""

    def __init__(
        self,
        model: torch.nn.Module,
        switch: MicroBatchSwitch,
        streams: TwoStreams | None = None,
        cut_to_capture: Callable[[int], int | None] = lambda tokens: None,
    ) -> None:
        """`cut_to_capture` says where else the piecewise graphs of a dummy run will be cut."""
        self.unsplit, self._switch, self._streams = model, switch, streams
        self._cut_to_capture, self._shared_state = cut_to_capture, shared_state(model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unsplit, name)

    def __call__(self, **inputs: Any) -> Any:
        whole = get_forward_context()
        sample = next(iter(whole.attn_metadata.values()), None) if whole.attn_metadata else None
        if isinstance(sample, Halves):
            return self._in_halves(whole, sample.cut, inputs)
        output = self.unsplit(**inputs)
        in_pieces = whole.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
        if in_pieces and (cut := self._cut_to_capture(inputs["positions"].shape[-1])):
            for mode in (CUDAGraphMode.NONE, CUDAGraphMode.PIECEWISE):  # Warm up, then capture.
                context = _changed(whole, attn_metadata=None, cudagraph_runtime_mode=mode)
                output = self._in_halves(context, cut, inputs)
        return output

    def _in_halves(self, whole: ForwardContext, cut: int, inputs: dict[str, Any]) -> Any:
        device, switch = inputs["positions"].device, self._switch
        enter, support = _like_this_thread(device), support_for(device.type)
        halves = slice(0, cut), slice(cut, inputs["positions"].shape[-1])
        # An eager step waits for the host or for arithmetic, and a second stream helps neither.
        streams = self._streams if backend_of(device).capturing() else None

        def begin_turn() -> None:
            support.begin_turn(whole, halves[switch.current])
            if streams:
                streams.begin_front()

        def put_aside() -> list[Restore]:
            if streams:
                streams.end_back()
            own = halves[switch.current]
            return [begin_turn, *(save(own.stop - own.start) for save in self._shared_state)]

        def forward() -> Any:
            index = switch.current
            tokens, metadata = halves[index], whole.attn_metadata
            if metadata:
                metadata = {layer: both.metadata[index] for layer, both in metadata.items()}
                metadata = streams.watching(metadata) if streams else metadata
            with enter() as stack:
                own = {
                    name: value[..., tokens] if name == "positions" else value[tokens]
                    for name, value in inputs.items()
                    if value is not None
                }
                context = _context_of_half(whole, tokens, metadata)
                stack.enter_context(override_forward_context(context))
                if streams:
                    stack.enter_context(streams.half(index))
                begin_turn()
                output = self.unsplit(**{**inputs, **own})
                if context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:
                    # The last piece lets go of its output, so the other half's may write there.
                    output = tree_map(torch.clone, output)
                return output

        switch.put_aside, switch.on_routed = put_aside, streams.end_back if streams else None
        with streams.step() if streams else contextlib.nullcontext():
            outputs = switch.run(forward, forward)
        return tree_map(lambda first, second: torch.cat([first, second]), *outputs)
