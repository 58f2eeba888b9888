"""The runner's additions on model runner V2, the only one from vLLM 0.35, and on its CPU twin.

Steps are split only without graphs, which are captured where the runner has no say.
"""

from typing import Any

from vllm.config import CUDAGraphMode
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


class Runner(AttentionRunner):
    overridden = (
        "_dummy_run",
        "initialize_kv_cache",
        "prepare_inputs",
        "prepare_attn",
        "sample_tokens",
    )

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
        if self.afd_seam.exchange.config.enable_dbo:
            self.afd_builders = [
                (group, SplitBuilder(group.metadata_builders[:], self.max_num_reqs, self.device))
                for groups in self.attn_groups
                for group in groups
                if group.metadata_builders
            ]
            wrap(self.model_state, "prepare_attn", self._afd_build_metadata)

    def _afd_build_metadata(self, build: Any, *args: Any, **kwargs: Any) -> Any:
        with self._afd_metadata_in_halves(
            None if self.afd_seam.in_dummy_run else self.afd_step.cut
        ):
            return build(*args, **kwargs)

    def prepare_inputs(self, scheduled: Any, requests: Any, *execution: Any) -> Any:
        """Only a GPU's runner is told how the step will be executed."""
        batch = super().prepare_inputs(scheduled, requests, *execution)
        graph = bool(execution) and execution[0].cg_mode != CUDAGraphMode.NONE
        self.afd_step = Step(batch.num_tokens, batch.num_tokens_after_padding, None, graph)
        return batch

    def prepare_attn(self, batch: Any) -> Any:
        tables, slots = super().prepare_attn(batch)
        if self.afd_seam.in_dummy_run:
            self._afd_begin_pass(self.afd_step.padded, 0)  # Warm-up replays graphs, which dispatch.
            return tables, slots
        if self.afd_builders:
            self.afd_step = self.afd_step._replace(cut=self._afd_cut(batch, tables))
        self._afd_begin_step()
        return tables, slots

    def _afd_cut(self, batch: Any, tables: Any) -> int | None:
        query_lens = batch.num_scheduled_tokens
        cut = self._afd_eager_cut(query_lens, bool((query_lens == 1).all()))
        # Only a prefill finds blocks in the cache, and only then is the wait for the tables due.
        if cut is not None and self.cache_config.enable_prefix_caching and batch.has_prefill:
            for table, size in zip(tables, self.block_tables.block_sizes, strict=True):
                blocks = table.cpu().numpy()
                if reads_ahead(cut, query_lens, batch.num_computed_tokens_np, blocks, size):
                    return None
        return cut

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        if self.vllm_config.speculative_config is not None:
            self._afd_begin_pass(0, 0)  # The routers mask a draft model's padding.
        return super().sample_tokens(*args, **kwargs)
