"""The runner's additions on model runner V1, which vLLM 0.26 has."""

from typing import Any

import numpy as np
from vllm.config import CUDAGraphMode

from afdserve.vllm_plugin.attention.runner import AttentionRunner, Step
from afdserve.vllm_plugin.attention.split_metadata import SplitBuilder, reads_ahead
from afdserve.vllm_plugin.compat import wrap
from afdserve.vllm_plugin.model_info import served_draft
from afdserve.vllm_plugin.seam import Seam

OVERRIDDEN = (
    "_dummy_run",
    "_model_forward",
    "_determine_batch_execution_and_padding",
    "_build_attention_metadata",
    "initialize_metadata_builders",
)


class Runner(AttentionRunner):
    overridden = OVERRIDDEN

    @classmethod
    def extend(cls, runner: Any, seam: Seam) -> None:
        super().extend(runner, seam)
        if served_draft(runner.vllm_config):
            wrap(runner.drafter, "_determine_batch_execution_and_padding", runner._afd_draft_pass)

    def _afd_draft_pass(self, decide: Any, num_tokens: int, **kwargs: Any) -> Any:
        decision = decide(num_tokens, **kwargs)
        if not self.afd_seam.in_dummy_run:
            self._afd_begin_pass(decision[1], num_tokens)
        return decision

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
        self.afd_step = Step(tokens, batch.num_tokens, cut, mode != CUDAGraphMode.NONE)
        return decision

    def _afd_reads_ahead(self, cut: int, query_lens: np.ndarray) -> bool:
        if self.afd_seam.in_dummy_run or not self.cache_config.enable_prefix_caching:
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
        if self.afd_seam.in_dummy_run and (mode == CUDAGraphMode.PIECEWISE or not uniform):
            return None
        return self._afd_eager_cut(query_lens, uniform)

    def _build_attention_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with self._afd_metadata_in_halves(self.afd_step.cut):
            return super()._build_attention_metadata(*args, **kwargs)

    def _model_forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.afd_seam.in_dummy_run:  # On Ascend, dummy runs come this way too.
            self._afd_begin_step()
        return super()._model_forward(*args, **kwargs)
