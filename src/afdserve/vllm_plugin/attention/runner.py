"""Additions to vLLM's model runner: step counters, padding, and the decision to split a step.

`compat/runner_v1.py` and `compat/runner_v2.py` attach them to the two generations of runner.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.config import CompilationMode, CUDAGraphMode

from afdserve.config.switches import is_on
from afdserve.logs import log
from afdserve.vllm_plugin.attention.micro_batches import SplittingModel
from afdserve.vllm_plugin.attention.split_metadata import SplitBuilder, choose_cut
from afdserve.vllm_plugin.attention.two_streams import TwoStreams, needs_one_stream
from afdserve.vllm_plugin.compat import hook, moved
from afdserve.vllm_plugin.devices import support_for
from afdserve.vllm_plugin.devices.accelerator import MOE_OP
from afdserve.vllm_plugin.seam import Seam

Base: Any = object
ONE_STREAM = "AFD_ONE_STREAM"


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

    @property
    def afd_decode_tokens(self) -> int:
        """Of one request in a decode step."""
        return 1

    @classmethod
    def extend(cls, runner: Any, seam: Seam) -> None:
        """Call once the model is loaded."""
        for name in cls.overridden:
            hook(runner, name)
        runner.__class__ = type(f"Afd{type(runner).__name__}", (cls, type(runner)), {})
        runner.afd_seam, runner.afd_builders = seam, []
        if seam.exchange.config.enable_dbo:
            splitting = seam.halves, runner._afd_streams(), runner._afd_cut_to_capture
            if isinstance(runner.model, CUDAGraphWrapper):
                runner.model.runnable = SplittingModel(runner.model.runnable, *splitting)
            else:
                runner.model = SplittingModel(runner.model, *splitting)

    def _afd_streams(self) -> TwoStreams | None:
        exchange, graphs = self.afd_seam.exchange, self.compilation_config.cudagraph_mode
        if is_on(ONE_STREAM) or not (exchange.backend.graphs and graphs.has_full_cudagraphs()):
            return None
        if cause := needs_one_stream(self.get_model(), self.vllm_config, exchange):
            log.info("The halves of a step share one stream, because of %s.", cause)
            return None
        return TwoStreams(torch.get_device_module(self.device))

    def get_model(self) -> Any:
        model = super().get_model()
        return model.unsplit if isinstance(model, SplittingModel) else model

    def _dummy_run(self, *args: Any, **kwargs: Any) -> Any:
        with self.afd_seam.dummy_run():
            return super()._dummy_run(*args, **kwargs)

    def _afd_plan(
        self, query_lens: np.ndarray, mode: CUDAGraphMode, padded: int, uniform: bool | None = None
    ) -> Step:
        """How to run a step for which vLLM chose `mode`. It may have to do without that graph.

        `uniform` says whether vLLM takes it for a decode step, where the lengths cannot tell.
        """
        tokens, in_pieces = int(query_lens.sum()), mode == CUDAGraphMode.PIECEWISE
        unsplit = Step(tokens, padded, None, mode != CUDAGraphMode.NONE)
        if not self.afd_builders:
            return unsplit
        if uniform is None:
            uniform = bool((query_lens == self.afd_decode_tokens).all())
        if self.afd_seam.in_dummy_run and (in_pieces or not uniform):
            return unsplit
        cut = self._afd_graph_cut(mode, padded) if uniform else None
        if cut is not None and cut < tokens:  # A split graph cannot run one half empty.
            return unsplit._replace(cut=cut)
        if mode == CUDAGraphMode.FULL and cut is None:
            return unsplit
        cut = self._afd_eager_cut(query_lens, uniform)
        stays = cut is None and mode != CUDAGraphMode.FULL
        return unsplit if stays else Step(tokens, tokens, cut, False)

    def _afd_graph_cut(self, mode: CUDAGraphMode, padded: int) -> int | None:
        """A graph serves every decode step that pads to its size, so only that size decides."""
        each = self.afd_decode_tokens
        cut = padded // each // 2 * each
        if mode == CUDAGraphMode.PIECEWISE:
            # Pieces can take turns only where they end at the experts.
            usable = (
                MOE_OP in (self.compilation_config.splitting_ops or ())
                and cut < self.max_num_reqs * each
            )
        else:
            usable = mode == CUDAGraphMode.FULL
        wanted = padded >= self.parallel_config.dbo_decode_token_threshold
        return cut if usable and wanted and cut else None

    def _afd_cut_to_capture(self, padded: int) -> int | None:
        dummy = self.afd_seam.in_dummy_run
        return self._afd_graph_cut(CUDAGraphMode.PIECEWISE, padded) if dummy else None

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
        whole = whole or not support_for(self.device.type).cuts_requests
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
        step = self.afd_step
        counters, split = self.afd_seam.exchange.counters, step.cut is not None
        graph = step.graph or (
            support_for(self.device.type).compiled_is_graph
            and self.compilation_config.mode != CompilationMode.NONE
        )
        counters.steps += 1
        counters.graph_steps += graph
        counters.split_steps += split
        counters.split_graph_steps += split and graph
        self._afd_begin_pass(step.padded, step.tokens, step.cut)

    def _afd_begin_pass(self, padded: int, tokens: int, cut: int | None = None) -> None:
        """Also for a pass that is not counted as a step, such as the draft model's."""
        exchange, edges = self.afd_seam.exchange, (0, cut, padded) if cut else (0, padded)
        for lane, (start, stop) in zip(exchange.lanes, itertools.pairwise(edges), strict=False):
            lane.set_padding(stop - start, max(min(tokens, stop) - start, 0))
        exchange.ring()
