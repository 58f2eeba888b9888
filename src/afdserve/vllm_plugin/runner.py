"""Additions to vLLM's model runner: step counters, padding, and the decision to split a step."""

from typing import Any, NamedTuple

import numpy as np
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.config import CompilationMode, CUDAGraphMode

from afdserve.vllm_plugin.compat import hook, wrap
from afdserve.vllm_plugin.micro_batches import SplittingModel
from afdserve.vllm_plugin.seam import Seam
from afdserve.vllm_plugin.split_metadata import SplitBuilder, choose_cut, reads_ahead
from afdserve.vllm_plugin.survey import served_draft

OVERRIDDEN = (
    "_dummy_run",
    "_model_forward",
    "_determine_batch_execution_and_padding",
    "_build_attention_metadata",
    "initialize_metadata_builders",
)
Base: Any = object


class Step(NamedTuple):
    tokens: int
    padded: int
    cut: int | None
    graph: bool


class AttentionRunner(Base):
    """Mixed into whichever model runner the platform made."""

    afd_seam: Seam
    afd_step: Step
    afd_builders: list[tuple[Any, SplitBuilder]]

    @classmethod
    def extend(cls, runner: Any, seam: Seam) -> None:
        """Call once the model is loaded."""
        for name in OVERRIDDEN:
            hook(runner, name)
        runner.__class__ = type(f"Afd{type(runner).__name__}", (cls, type(runner)), {})
        runner.afd_seam, runner.afd_builders = seam, []
        if served_draft(runner.vllm_config):
            wrap(runner.drafter, "_determine_batch_execution_and_padding", runner._afd_draft_pass)
        if seam.exchange.config.enable_dbo:
            if isinstance(runner.model, CUDAGraphWrapper):
                runner.model.runnable = SplittingModel(runner.model.runnable, seam.turns)
            else:
                runner.model = SplittingModel(runner.model, seam.turns)

    def _afd_draft_pass(self, decide: Any, num_tokens: int, **kwargs: Any) -> Any:
        """The draft model runs after sampling, unsplit, and pads in its own way."""
        decision = decide(num_tokens, **kwargs)
        if not self.afd_seam.rehearsing:
            self.afd_seam.exchange.lanes[0].set_padding(decision[1], num_tokens)
            self.afd_seam.exchange.ring()
        return decision

    def get_model(self) -> Any:
        model = super().get_model()
        return model.unsplit if isinstance(model, SplittingModel) else model

    def initialize_metadata_builders(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_metadata_builders(*args, **kwargs)
        if not self.afd_seam.exchange.config.enable_dbo:
            return
        groups = [group for groups in self.attn_groups for group in groups]
        firsts = [group.metadata_builders[0] for group in groups]
        super().initialize_metadata_builders(*args, **kwargs)
        self.afd_builders = [
            (group, SplitBuilder([first, *group.metadata_builders], self.max_num_reqs, self.device))
            for group, first in zip(groups, firsts, strict=True)
        ]

    def _dummy_run(self, *args: Any, **kwargs: Any) -> Any:
        self.afd_seam.rehearsing = True
        try:
            return super()._dummy_run(*args, **kwargs)
        finally:
            self.afd_seam.rehearsing = False

    def _determine_batch_execution_and_padding(self, *args: Any, **kwargs: Any) -> Any:
        decide = super()._determine_batch_execution_and_padding
        decision = decide(*args, **kwargs)
        mode, batch = decision[:2]
        query_lens = kwargs["num_scheduled_tokens_np"]
        tokens, cut = int(query_lens.sum()), None
        if self.afd_builders:
            cut = self._afd_cut(query_lens, mode, batch, kwargs.get("force_uniform_decode"))
            # Pieces of a graph cannot take turns, and a split graph cannot run one half empty.
            if cut is not None and (mode == CUDAGraphMode.PIECEWISE or cut >= tokens):
                decision = decide(*args, **{**kwargs, "force_eager": True})
                mode, batch = decision[:2]
                cut = self._afd_cut(query_lens, mode, batch, None)
            if cut is not None and self._afd_reads_ahead(cut, query_lens):
                decision, cut = decide(*args, **{**kwargs, "force_eager": True}), None
                mode, batch = decision[:2]
        compiled_on_cpu = (
            self.device.type == "cpu" and self.compilation_config.mode != CompilationMode.NONE
        )
        graph = mode != CUDAGraphMode.NONE or compiled_on_cpu
        self.afd_step = Step(tokens, batch.num_tokens, cut, graph)
        return decision

    def _afd_reads_ahead(self, cut: int, query_lens: np.ndarray) -> bool:
        if self.afd_seam.rehearsing or not self.cache_config.enable_prefix_caching:
            return False
        computed = self.input_batch.num_computed_tokens_cpu[: len(query_lens)]
        return any(
            reads_ahead(cut, query_lens, computed, table.get_numpy_array(), table.block_size)
            for table in self.input_batch.block_table.block_tables
        )

    def _afd_cut(
        self, query_lens: np.ndarray, mode: CUDAGraphMode, batch: Any, uniform: bool | None
    ) -> int | None:
        parallel, per_request = self.parallel_config, self.uniform_decode_query_len
        if mode == CUDAGraphMode.FULL:
            # A graph serves every batch that pads to its size, so only that size may decide.
            wanted = batch.uniform and batch.num_tokens >= parallel.dbo_decode_token_threshold
            return batch.num_tokens // per_request // 2 * per_request or None if wanted else None
        if uniform is None:
            uniform = bool((query_lens == per_request).all())
        if self.afd_seam.rehearsing and (mode == CUDAGraphMode.PIECEWISE or not uniform):
            return None
        threshold = (
            parallel.dbo_decode_token_threshold if uniform else parallel.dbo_prefill_token_threshold
        )
        if query_lens.sum() < threshold:
            return None
        # A linear-attention layer's state must pass through a request's tokens in one piece.
        # With speculation, back ends would take a short piece of a prefill for a draft.
        whole = uniform or self.model_config.is_hybrid or self.speculative_config is not None
        return choose_cut(query_lens, whole_requests=whole)

    def _build_attention_metadata(self, *args: Any, **kwargs: Any) -> Any:
        cut = self.afd_step.cut
        if cut is None:
            return super()._build_attention_metadata(*args, **kwargs)
        for group, builder in self.afd_builders:
            builder.cut = cut
            group.metadata_builders.insert(0, builder)
        try:
            return super()._build_attention_metadata(*args, **kwargs)
        finally:
            for group, _ in self.afd_builders:
                del group.metadata_builders[0]

    def _model_forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.afd_seam.rehearsing and self.device.type == "npu":
            return super()._model_forward(*args, **kwargs)  # Its dummy runs come this way too.
        exchange, step = self.afd_seam.exchange, self.afd_step
        counters, split = exchange.counters, step.cut is not None
        counters.steps += 1
        counters.graph_steps += step.graph
        counters.split_steps += split
        counters.split_graph_steps += split and step.graph
        skipped = step.cut or 0
        if split:
            exchange.lanes[0].set_padding(0, 0)
        exchange.lanes[split].set_padding(step.padded - skipped, step.tokens - skipped)
        exchange.ring()
        return super()._model_forward(*args, **kwargs)
