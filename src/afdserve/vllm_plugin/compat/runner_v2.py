"""The runner's additions on model runner V2, the only one from vLLM 0.35, and on its CPU twin.

A manager captures and chooses the graphs there, past the runner's methods, so two of its own are
wrapped. vLLM's split graphs are not used: they take turns inside its all-to-all kernels.
"""

import dataclasses
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.utils import AttentionGroup

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.attention.runner import AttentionRunner, Step
from afdserve.vllm_plugin.attention.split_metadata import SplitBuilder, reads_ahead
from afdserve.vllm_plugin.compat import wrap
from afdserve.vllm_plugin.devices import support_for
from afdserve.vllm_plugin.seam import Seam


def _builder_for_each_half(
    create: Any, *args: Any, num_metadata_builders: int = 1, **kwargs: Any
) -> None:
    create(*args, num_metadata_builders=2 * num_metadata_builders, **kwargs)


def _decodes(graph: Any) -> bool | None:
    """Of a `BatchExecutionDescriptor`. Only a full graph is for one kind of step."""
    return graph.uniform_token_count == 1 if graph.cg_mode == CUDAGraphMode.FULL else None


class Runner(AttentionRunner):
    overridden = (
        "_dummy_run",
        "gather_batch_req_state",
        "initialize_kv_cache",
        "prepare_inputs",
        "prepare_attn",
        "sample_tokens",
    )
    afd_requests: Any = None
    """vLLM's `BatchReqState` of this step. A dummy run has none."""

    @classmethod
    def extend(cls, runner: Any, seam: Seam) -> None:
        if seam.exchange.config.enable_dbo:
            if support_for().has_graphs and hasattr(runner.model, "get_model_state_cls"):
                raise ConfigError(
                    f"--enable-dbo cannot split the inputs that {type(runner.model).__name__} "
                    "prepares by itself. Drop the flag."
                )
            wrap(AttentionGroup, "create_metadata_builders", _builder_for_each_half)
        super().extend(runner, seam)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        if not self.afd_seam.exchange.config.enable_dbo:
            return
        self.afd_builders = [
            (group, SplitBuilder(group.metadata_builders[:], self.max_num_reqs, self.device))
            for groups in self.attn_groups
            for group in groups
            if group.metadata_builders
        ]
        wrap(self.model_state, "prepare_attn", self._afd_build_metadata)
        if support_for(self.device.type).has_graphs:
            wrap(CudaGraphManager, "capture", self._afd_capture)
            wrap(self.cudagraph_manager, "dispatch", self._afd_choose_graph)

    def _afd_build_metadata(self, build: Any, *args: Any, **kwargs: Any) -> Any:
        with self._afd_metadata_in_halves(self.afd_step.cut):
            return build(*args, **kwargs)

    def _dummy_run(self, *args: Any, **kwargs: Any) -> Any:
        self.afd_step = Step(0, 0, None, False)
        return super()._dummy_run(*args, **kwargs)

    def _afd_plan_dummy(self, graph: Any) -> None:
        cut = self._afd_graph_cut(graph.cg_mode, graph.num_tokens) if _decodes(graph) else None
        self.afd_step = Step(graph.num_tokens, graph.num_tokens, cut, True)

    def _afd_capture(self, capture: Any, manager: Any, prepare: Any, *args: Any, **kw: Any) -> None:
        def prepare_in_halves(graph: Any) -> Any:
            self._afd_plan_dummy(graph)
            return prepare(graph)

        own = manager is self.cudagraph_manager
        capture(manager, prepare_in_halves if own else prepare, *args, **kw)

    def gather_batch_req_state(self, *args: Any, **kwargs: Any) -> Any:
        self.afd_requests, uniform_tokens = super().gather_batch_req_state(*args, **kwargs)
        return self.afd_requests, uniform_tokens

    def _afd_choose_graph(self, choose: Any, rows: int, tokens: int, *args: Any, **kw: Any) -> Any:
        graph, requests = choose(rows, tokens, *args, **kw), self.afd_requests
        if requests is None:
            self._afd_plan_dummy(graph)
            return graph
        query_lens = requests.num_scheduled_tokens
        step = self._afd_plan(query_lens, graph.cg_mode, graph.num_tokens, _decodes(graph))
        # The block tables come later, and by then only an eager step can still be left unsplit.
        if step.graph and not (step.cut and self._afd_may_read_ahead(requests)):
            return graph
        return dataclasses.replace(
            graph, cg_mode=CUDAGraphMode.NONE, num_tokens=tokens, num_reqs=rows,
            uniform_token_count=None, max_query_len=None,
        )  # fmt: skip

    def prepare_inputs(self, scheduled: Any, requests: Any, *execution: Any) -> Any:
        """Only a GPU's runner is told how the step will be executed."""
        batch = super().prepare_inputs(scheduled, requests, *execution)
        mode, decodes = CUDAGraphMode.NONE, None
        if execution:
            mode, decodes = execution[0].cg_mode, _decodes(execution[0])
        padded = batch.num_tokens_after_padding
        step = self._afd_plan(batch.num_scheduled_tokens, mode, padded, decodes)
        self.afd_step = step._replace(tokens=batch.num_tokens)  # Drafts may have been dropped.
        return batch

    def prepare_attn(self, batch: Any) -> Any:
        tables, slots = super().prepare_attn(batch)
        step = self.afd_step
        if self.afd_seam.in_dummy_run:
            self._afd_begin_pass(step.padded, 0, step.cut)  # Warm-up replays graphs.
            return tables, slots
        if step.cut and self._afd_may_read_ahead(batch) and self._afd_reads_ahead(batch, tables):
            self.afd_step = step._replace(cut=None)
        self._afd_begin_step()
        return tables, slots

    def _afd_may_read_ahead(self, batch: Any) -> bool:
        """Only a prefill finds blocks in the cache."""
        return bool(self.cache_config.enable_prefix_caching and batch.has_prefill)

    def _afd_reads_ahead(self, batch: Any, tables: Any) -> bool:
        """This waits for the device."""
        cut, query_lens = self.afd_step.cut or 0, batch.num_scheduled_tokens
        return any(
            reads_ahead(cut, query_lens, batch.num_computed_tokens_np, table.cpu().numpy(), size)
            for table, size in zip(tables, self.block_tables.block_sizes, strict=True)
        )

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        if self.vllm_config.speculative_config is not None:
            self._afd_begin_pass(0, 0)  # The routers mask a draft model's padding.
        return super().sample_tokens(*args, **kwargs)
