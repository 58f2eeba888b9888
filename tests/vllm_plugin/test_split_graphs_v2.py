"""Split graphs on the newer GPU runner: vLLM's own manager and metadata, and no CUDA."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context

from afdserve.vllm_plugin.attention.micro_batches import SplittingModel
from afdserve.vllm_plugin.devices import support_for
from tests.conftest import OLDER_VLLM
from tests.vllm_plugin.runners import MAX_REQUESTS, Echo, StandInRunner, with_additions

if OLDER_VLLM:
    pytest.skip("needs vLLM 0.35.0 or later", allow_module_level=True)

from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.utils import AttentionGroup

from afdserve.vllm_plugin.compat.runner_v2 import Runner

SIZES = [2, 4, 16]


def addresses(metadata):
    names = "query_start_loc", "seq_lens", "block_table_tensor", "slot_mapping"
    return [(len(part := getattr(metadata, name)), part.data_ptr()) for name in names]


class Model(torch.nn.Module):
    """Notes what each pass would have a graph read."""

    def __init__(self):
        super().__init__()
        self.passes = []

    def forward(self, positions, **others):
        self.passes.append(addresses(get_forward_context().attn_metadata["layer"]))
        return positions[:, None]


class GpuRunner(StandInRunner):
    """Makes the calls of vLLM's runner, in its order."""

    def initialize_kv_cache(self):
        config = VllmConfig()
        config.model_config = mock.Mock(
            max_model_len=64, supports_multimodal_inputs=False, enable_prompt_embeds=False
        )
        config.scheduler_config.max_num_seqs = MAX_REQUESTS
        self.compilation_config = compilation = config.compilation_config
        compilation.decode_cudagraph_capture_request_sizes = SIZES
        compilation.max_cudagraph_capture_size = MAX_REQUESTS
        self.cudagraph_manager = cudagraph_utils.ModelCudaGraphManager(
            config, self.device, CUDAGraphMode.FULL_DECODE_ONLY, {1: MAX_REQUESTS}
        )
        self.model_state = object.__new__(DefaultModelState)
        vars(self.model_state).update(model_config=config.model_config, mm_prefix_ranges=None)
        self.model_state.prepare_dummy_inputs = lambda *sizes: {}
        self.attn_groups = [[AttentionGroup(None, ["layer"], None, 0)]]
        self.attn_groups[0][0].metadata_builders = [Echo(), Echo()]
        self.caches = SimpleNamespace(kv_cache_groups=[SimpleNamespace(layer_names=["layer"])])
        self.buffers = InputBuffers(MAX_REQUESTS, 64, self.device)
        tables, slots = torch.ones(MAX_REQUESTS, 4, dtype=torch.int32), torch.zeros(1, 64)
        self.block_tables = SimpleNamespace(
            cp_size=1,
            block_sizes=[4],
            get_dummy_block_tables=lambda rows: (tables[:rows],),
            get_dummy_slot_mappings=lambda tokens: slots[:, :tokens],
        )

    def capture_model(self):
        with self.afd_seam.dummy_run():
            self.cudagraph_manager.capture(
                self.model, self.model_state, self.buffers, None, self.block_tables,
                self.attn_groups, self.caches,
            )  # fmt: skip

    def gather_batch_req_state(self, requests, dummy_run):
        return None if dummy_run else requests, 1

    def prepare_inputs(self, scheduled, requests, graph, loras):
        batch = InputBatch.make_dummy(graph.num_reqs, graph.num_tokens, self.buffers)
        batch.num_scheduled_tokens = requests.num_scheduled_tokens
        batch.num_reqs = batch.num_tokens = len(requests.num_scheduled_tokens)
        batch.has_prefill = requests.has_prefill
        batch.num_computed_tokens_np = np.full(batch.num_reqs, 4)
        batch.num_computed_tokens_np[-1] = 3  # It fills the block that all the others read.
        return batch

    def prepare_attn(self, batch):
        tables = self.block_tables.get_dummy_block_tables(batch.num_reqs_after_padding)
        return tables, self.block_tables.get_dummy_slot_mappings(batch.num_tokens_after_padding)

    def decode(self, count, has_prefill=False, dummy_run=False):
        requests = SimpleNamespace(
            num_scheduled_tokens=np.ones(count, np.int32), has_prefill=has_prefill
        )
        _, uniform = self.gather_batch_req_state(requests, dummy_run)
        graph = self.cudagraph_manager.dispatch(count, count, uniform, num_active_loras=0)
        if dummy_run:
            batch = InputBatch.make_dummy(graph.num_reqs, graph.num_tokens, self.buffers)
            tables = GpuRunner.prepare_attn(self, batch)
        else:
            tables = self.prepare_attn(batch := self.prepare_inputs(None, requests, graph, 0))
        metadata = self.model_state.prepare_attn(
            batch, graph.cg_mode, *tables, self.attn_groups, self.caches
        )["layer"]
        return graph, list(map(addresses, getattr(metadata, "metadata", [metadata])))


@pytest.fixture
def runner(monkeypatch):
    for name in ("get_pp_group", "graph_capture", "current_platform", "current_stream"):
        monkeypatch.setattr(cudagraph_utils, name, mock.MagicMock())
    for name in ("CUDAGraph", "graph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(cudagraph_utils, "is_global_first_rank", lambda: False)
    monkeypatch.setattr(type(support_for("cpu")), "has_graphs", True)
    manager = cudagraph_utils.CudaGraphManager
    monkeypatch.setattr(manager, "capture", manager.capture)  # So that it is unwrapped afterwards.
    runner = with_additions(Runner, GpuRunner())
    runner.model = SplittingModel(Model(), runner.afd_seam.halves)
    runner.initialize_kv_cache()
    runner.capture_model()
    return runner


@pytest.mark.parametrize("dummy_run", [False, True])
@pytest.mark.parametrize(
    ("count", "padded", "passes"),
    [(2, 2, slice(9, 10)), (3, 4, slice(6, 8)), (9, 16, slice(2, 4)), (16, 16, slice(2, 4))],
)
def test_a_step_fills_what_its_graph_reads(runner, count, padded, passes, dummy_run):
    """The graphs are captured from the largest down, each after one warm-up."""
    graph, metadata = runner.decode(count, dummy_run=dummy_run)
    assert (graph.cg_mode, graph.num_tokens) == (CUDAGraphMode.FULL, padded)
    assert metadata == runner.model.passes[passes] and len(runner.model.passes) == 10
    assert runner.afd_seam.exchange.counters.split_graph_steps == (padded > 2 and not dummy_run)


def test_the_second_lane_leaves_out_the_padding(runner):
    runner.decode(9)
    first, second = (lane.set_padding.call_args.args for lane in runner.afd_seam.exchange.lanes)
    assert (first, second) == ((8, 8), (8, 1))


def test_a_step_that_would_leave_a_half_empty_is_split_eagerly(runner):
    graph, (first, second) = runner.decode(6)
    assert (graph.cg_mode, graph.num_tokens, graph.num_reqs) == (CUDAGraphMode.NONE, 6, 6)
    assert first[-1][0] == second[-1][0] == 3


def test_a_step_whose_first_half_needs_the_seconds_cache_runs_whole(runner):
    runner.cache_config = SimpleNamespace(enable_prefix_caching=True)
    graph, metadata = runner.decode(4, has_prefill=True)
    assert (graph.cg_mode, len(metadata)) == (CUDAGraphMode.NONE, 1)
