"""Additions to vLLM's model runner: step counters, padding, and the decision to split a step.

`compat/runner_v1.py` and `compat/runner_v2.py` attach them to the two generations of runner.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.config import CompilationMode

from afdserve.vllm_plugin.attention.micro_batches import SplittingModel
from afdserve.vllm_plugin.attention.split_metadata import SplitBuilder, choose_cut
from afdserve.vllm_plugin.compat import hook, moved
from afdserve.vllm_plugin.devices import support_for
from afdserve.vllm_plugin.seam import Seam

Base: Any = object


class Step(NamedTuple):
    tokens: int
    padded: int
    cut: int | None
    graph: bool


class AttentionRunner(Base):
    """Mixed into whichever model runner the platform made."""

    overridden: ClassVar[tuple[str, ...]]
    afd_seam: Seam
    afd_step: Step
    afd_builders: list[tuple[Any, SplitBuilder]]

    @classmethod
    def extend(cls, runner: Any, seam: Seam) -> None:
        """Call once the model is loaded."""
        for name in cls.overridden:
            hook(runner, name)
        runner.__class__ = type(f"Afd{type(runner).__name__}", (cls, type(runner)), {})
        runner.afd_seam, runner.afd_builders = seam, []
        if seam.exchange.config.enable_dbo:
            if isinstance(runner.model, CUDAGraphWrapper):
                runner.model.runnable = SplittingModel(runner.model.runnable, seam.halves)
            else:
                runner.model = SplittingModel(runner.model, seam.halves)

    def get_model(self) -> Any:
        model = super().get_model()
        return model.unsplit if isinstance(model, SplittingModel) else model

    def _dummy_run(self, *args: Any, **kwargs: Any) -> Any:
        with self.afd_seam.dummy_run():
            return super()._dummy_run(*args, **kwargs)

    def _afd_eager_cut(self, query_lens: np.ndarray, uniform: bool) -> int | None:
        parallel = self.parallel_config
        threshold = (
            parallel.dbo_decode_token_threshold if uniform else parallel.dbo_prefill_token_threshold
        )
        if query_lens.sum() < threshold:
            return None
        # A linear-attention layer's state must pass through a request's tokens in one piece.
        # With speculation, back ends would take a short piece of a prefill for a draft.
        # A sparse layer's indexer is only known to work on whole requests.
        model, speculation = self.model_config, self.vllm_config.speculative_config
        whole = uniform or model.is_hybrid or speculation or moved.has_sparse_attention(model)
        return choose_cut(query_lens, whole_requests=bool(whole))

    @contextlib.contextmanager
    def _afd_metadata_in_halves(self, cut: int | None) -> Iterator[None]:
        builders = self.afd_builders if cut else []
        for group, builder in builders:
            builder.cut = cut or 0
            group.metadata_builders.insert(0, builder)
        try:
            yield
        finally:
            for group, _ in builders:
                del group.metadata_builders[0]

    def _afd_begin_step(self) -> None:
        exchange, step = self.afd_seam.exchange, self.afd_step
        counters, split = exchange.counters, step.cut is not None
        graph = step.graph or (
            support_for(self.device.type).compiled_is_graph
            and self.compilation_config.mode != CompilationMode.NONE
        )
        counters.steps += 1
        counters.graph_steps += graph
        counters.split_steps += split
        counters.split_graph_steps += split and graph
        skipped = step.cut or 0
        if split:
            exchange.lanes[0].set_padding(0, 0)
        exchange.lanes[split].set_padding(step.padded - skipped, step.tokens - skipped)
        exchange.ring()

    def _afd_begin_pass(self, padded: int, tokens: int) -> None:
        """An unsplit pass that is not counted as a step, such as the draft model's."""
        self.afd_seam.exchange.lanes[0].set_padding(padded, tokens)
        self.afd_seam.exchange.ring()
