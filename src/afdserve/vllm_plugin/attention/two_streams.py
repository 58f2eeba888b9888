"""In a captured graph, each half of a step gets a stream, so that their small kernels run together.

A half's *turn* lasts from one dispatch to its next. Its *front* combines the answers and makes the
next layer's queries, keys and values. Its *back* is attention and the router. Then it dispatches.

    first half:   back            | dispatch, front | back
    second half:  dispatch, front | back            | dispatch, front

Fronts run one after the other, and so do backs. So no layer ever runs beside itself, and
attention's workspaces have one user at a time. A dispatch touches only its own lane, so nothing
waits for it. The router stays in the back, or attention would fill the device and hold it up.
Unordered streams would fall into step for that reason: both halves would dispatch, and wait,
together.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from afdserve.attention.exchange import Exchange
from afdserve.vllm_plugin.compat.shared_state import shared_state

PLAIN_PACKAGES = ("torch.", "afdserve.", "vllm.model_executor.")
"""Elsewhere, vLLM's models bring streams and scratch memory of their own."""
PLAIN_FP8_KERNELS = ("Cutlass", "DeepGemm", "Triton")
"""They allocate their scratch memory with each call, on the caller's stream."""


class TwoStreams:
    """Only one half queues work at a time, so the last front and back are the other half's."""

    def __init__(self, streams: Any) -> None:
        """`streams` is torch's module for the device."""
        self._streams, self._second = streams, streams.Stream()
        self._in_front = self._in_back = False

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        first = self._streams.current_stream()
        self._front_done = self._back_done = first.record_event()
        try:
            yield
        finally:
            first.wait_event(self._second.record_event())

    @contextlib.contextmanager
    def half(self, index: int) -> Iterator[None]:
        with self._streams.stream(self._second) if index else contextlib.nullcontext():
            try:
                yield
            finally:
                self.end_back()

    def begin_front(self) -> None:
        self._streams.current_stream().wait_event(self._front_done)
        self._in_front = True

    def begin_back(self) -> None:
        if self._in_front:
            stream, self._in_front, self._in_back = self._streams.current_stream(), False, True
            self._front_done = stream.record_event()
            stream.wait_event(self._back_done)

    def end_back(self) -> None:
        self.begin_back()
        if self._in_back:
            self._back_done, self._in_back = self._streams.current_stream().record_event(), False

    def watching(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """Every back end looks its metadata up before it touches the cache, also when compiled."""
        return _Watched(metadata, self)


class _Watched(dict[str, Any]):
    def __init__(self, metadata: dict[str, Any], streams: TwoStreams) -> None:
        super().__init__(metadata)
        self._streams = streams

    def __getitem__(self, layer: str) -> Any:
        self._streams.begin_back()
        return super().__getitem__(layer)

    def get(self, layer: str, default: Any = None) -> Any:
        self._streams.begin_back()
        return super().get(layer, default)


def _has_a_stream(module: nn.Module) -> bool:
    held = [value for value in vars(module).values() if not isinstance(value, torch.Tensor)]
    return any(isinstance(value, torch.Stream) for value in held + gc.get_referents(*held))


def _may_share_scratch(module: nn.Module) -> bool:
    if not type(module).__module__.startswith(PLAIN_PACKAGES):
        return True
    if isinstance(module, LinearBase):
        method = module.quant_method
        kernel = type(getattr(method, "fp8_linear", None)).__name__
        return not (
            isinstance(method, UnquantizedLinearMethod) or kernel.startswith(PLAIN_FP8_KERNELS)
        )
    # The seam runs shared experts on the half's own stream.
    return not isinstance(module, SharedExperts) and _has_a_stream(module)


def needs_one_stream(model: nn.Module, vllm_config: VllmConfig, exchange: Exchange) -> str | None:
    """What a front could disturb in the other half's back, if there is such a thing."""
    unknown = next(filter(_may_share_scratch, model.modules()), None)
    causes = {
        "tensor parallelism": vllm_config.parallel_config.tensor_parallel_size > 1,
        "resident experts": exchange.may_keep_experts or exchange.config.resident_layers,
        "state that its layers pass on": shared_state(model),
        f"its {type(unknown).__name__}": unknown is not None,
        # These two have not been compared on two streams.
        "speculative decoding": vllm_config.speculative_config,
        "linear attention": vllm_config.model_config.is_hybrid,
    }
    return next((cause for cause, present in causes.items() if present), None)
