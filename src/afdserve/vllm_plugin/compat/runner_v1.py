"""The runner's additions on model runner V1, which vLLM 0.26 has."""

import functools
from collections.abc import Callable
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
    "initialize_attn_backend",
    "initialize_metadata_builders",
)


class Runner(AttentionRunner):
    overridden = OVERRIDDEN

    @classmethod
    def extend(cls, runner: Any, seam: Seam) -> None:
        super().extend(runner, seam)
        if served_draft(runner.vllm_config):
            wrap(runner.drafter, "_determine_batch_execution_and_padding", runner._afd_draft_pass)

    @property
    def afd_decode_tokens(self) -> int:
        return int(self.uniform_decode_query_len)

    def _afd_draft_pass(self, decide: Any, num_tokens: int, **kwargs: Any) -> Any:
        decision = decide(num_tokens, **kwargs)
        if not self.afd_seam.in_dummy_run:
            self._afd_begin_pass(decision[1], num_tokens)
        return decision

    def initialize_metadata_builders(self, *args: Any, **kwargs: Any) -> None:
        create = functools.partial(super().initialize_metadata_builders, *args, **kwargs)
        create()
        self._afd_add_builders(create)

    def initialize_attn_backend(self, *args: Any, **kwargs: Any) -> None:
        """vllm-ascend makes its builders here, and never calls the method above."""
        super().initialize_attn_backend(*args, **kwargs)
        groups = [group for groups in self.attn_groups for group in groups]

        def create() -> None:
            for group in groups:
                group.create_metadata_builders(self.vllm_config, self.device)

        if any(group.metadata_builders for group in groups):
            self._afd_add_builders(create)

    def _afd_add_builders(self, create: Callable[[], None]) -> None:
        """`create` gives each group a new builder in place of the one that it has."""
        if not self.afd_seam.exchange.config.enable_dbo:
            return
        groups = [group for groups in self.attn_groups for group in groups]
        firsts = [group.metadata_builders[0] for group in groups]
        create()
        self.afd_builders = [
            (group, SplitBuilder([first, *group.metadata_builders], self.max_num_reqs, self.device))
            for group, first in zip(groups, firsts, strict=True)
        ]

    def _determine_batch_execution_and_padding(self, *args: Any, **kwargs: Any) -> Any:
        decide = super()._determine_batch_execution_and_padding
        decision = decide(*args, **kwargs)
        mode, batch = decision[:2]
        query_lens = kwargs["num_scheduled_tokens_np"]
        uniform = (
            batch.uniform if mode == CUDAGraphMode.FULL else kwargs.get("force_uniform_decode")
        )
        step = self._afd_plan(query_lens, mode, batch.num_tokens, uniform)
        if step.cut is not None and self._afd_reads_ahead(step.cut, query_lens):
            step = Step(step.tokens, step.tokens, None, False)
        if mode != CUDAGraphMode.NONE and not step.graph:
            decision = decide(*args, **{**kwargs, "force_eager": True})
        self.afd_step = step
        return decision

    def _afd_reads_ahead(self, cut: int, query_lens: np.ndarray) -> bool:
        if self.afd_seam.in_dummy_run or not self.cache_config.enable_prefix_caching:
            return False
        computed = self.input_batch.num_computed_tokens_cpu[: len(query_lens)]
        return any(
            reads_ahead(cut, query_lens, computed, table.get_numpy_array(), table.block_size)
            for table in self.input_batch.block_table.block_tables
        )

    def _build_attention_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with self._afd_metadata_in_halves(self.afd_step.cut):
            return super()._build_attention_metadata(*args, **kwargs)

    def _model_forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.afd_seam.in_dummy_run:  # On Ascend, dummy runs come this way too.
            self._afd_begin_step()
        return super()._model_forward(*args, **kwargs)
