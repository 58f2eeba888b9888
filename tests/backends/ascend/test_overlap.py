"""Dual-batch overlap on Ascend. The metadata and the rotary tables are a stand-in's, and with
`-m slow` vllm-ascend's own definitions, taken out of its source and run on the CPU."""

import ast
import dataclasses
import sys
import threading
import typing
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import ForwardContext, get_forward_context, override_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.utils import AttentionGroup

from afdserve.backends.npu import NpuBackend
from afdserve.vllm_plugin.attention import micro_batches, runner, split_metadata
from afdserve.vllm_plugin.attention.micro_batches import Halves, MicroBatchSwitch, SplittingModel
from afdserve.vllm_plugin.devices import npu
from tests.backends.ascend.test_real_source import RUNNER, calls, find, module, nodes
from tests.conftest import OLDER_VLLM
from tests.vllm_plugin.runners import Echo, StandInRunner, with_additions

if not OLDER_VLLM:
    pytest.skip("vllm-ascend exists only for vLLM 0.26.0", allow_module_level=True)

from afdserve.vllm_plugin.compat.runner_v1 import Runner
from tests.backends.ascend import stand_in_vllm_ascend

ROTARY, METADATA = stand_in_vllm_ascend.ROTARY, "vllm_ascend.attention.utils"
TABLE = torch.arange(40.0).view(20, 2)
"""Each position's cosine and sine."""


def run_definitions(source, names, namespace):
    body = ast.parse("from __future__ import annotations").body
    body += [find(module(source), name) for name in names]
    exec(compile(ast.Module(body, []), source, "exec"), namespace)


@pytest.fixture(params=["stand-in", pytest.param("source", marks=pytest.mark.slow)])
def ascend(request, install_stand_in, monkeypatch):
    install_stand_in(stand_in_vllm_ascend.MODULES)
    for user in (micro_batches, runner, split_metadata):
        monkeypatch.setattr(user, "support_for", lambda device: npu.Support())
    rotary, metadata = sys.modules[ROTARY], sys.modules[METADATA]
    if request.param == "source":
        vars(rotary).update(torch=torch)
        run_definitions(ROTARY, stand_in_vllm_ascend.MODULES[ROTARY], vars(rotary))
        vars(metadata).update(vars(dataclasses), __name__=METADATA, Any=typing.Any)
        vars(metadata).update(CommonAttentionMetadata=CommonAttentionMetadata)
        run_definitions(METADATA, ["AscendCommonAttentionMetadata"], vars(metadata))
    vars(rotary).update(
        _cos_sin_cache=TABLE, _cos_cache=TABLE[:, :1], _sin_cache=TABLE[:, 1:],
        _cos=torch.ones(1, 16, 1, 2), _sin=torch.zeros(1, 16, 1, 2),
        _cos_mla=torch.ones(16, 1, 1, 1), _sin_mla=torch.zeros(16, 1, 1, 1),
    )  # fmt: skip
    return SimpleNamespace(rotary=rotary, Metadata=metadata.AscendCommonAttentionMetadata)


def test_each_half_gets_its_own_lengths_and_rotary_tables(ascend):
    class MlaBuilder:
        def build(self, common_prefix_len, common):
            positions = common.positions[: common.num_actual_tokens]
            cos, sin = ascend.rotary.get_cos_and_sin_mla(positions, use_cache=True)
            return SimpleNamespace(common=common, decode=SimpleNamespace(cos=cos, sin=sin))

    starts, positions = torch.arange(7, dtype=torch.int32), torch.arange(10, 20)
    lengths = positions[:6] + 1
    whole = ascend.Metadata(
        starts, starts.clone(), lengths, 6, 6, 1, 16, torch.arange(6)[:, None], torch.arange(8),
        positions=positions, seq_lens_cpu=lengths, num_computed_tokens_cpu=lengths - 1,
        num_input_tokens=8,
    )  # fmt: skip
    builder = split_metadata.SplitBuilder([MlaBuilder(), MlaBuilder()], 16, torch.device("cpu"))
    builder.cut = 3
    halves = builder.build(0, whole).metadata
    assert [half.common.num_input_tokens for half in halves] == [3, 5]
    for half, own in zip(halves, positions[:6].chunk(2), strict=True):
        assert torch.equal(half.common.seq_lens_cpu, own + 1)
        assert torch.equal(half.common.num_computed_tokens_cpu, own)
        rotation = torch.stack([half.decode.cos.flatten(), half.decode.sin.flatten()], 1)
        assert torch.equal(rotation, TABLE[own])


def test_each_turn_finds_its_own_context_and_rotary_slices(ascend):
    switch, positions = MicroBatchSwitch(), torch.arange(3, 10)

    class Model(torch.nn.Module):
        def forward(self, positions):
            seen = []
            for _ in range(2):
                context, rotary = get_forward_context(), ascend.rotary
                assert (context.num_tokens, context.moe_comm_type) == (len(positions), "gather")
                seen += [
                    context.input_ids,
                    *(x[0, :, 0, 0] for x in rotary.get_cos_and_sin_slice()),
                ]
                switch.switch()
            return torch.stack(seen, 1)

    outputs = []
    for metadata in (None, Halves(2, (None, None))):
        context = ForwardContext({}, {"layer": metadata}, {})
        vars(context).update(num_tokens=7, input_ids=100 + positions, moe_comm_type="gather")
        ascend.rotary.update_cos_sin(positions)
        with override_forward_context(context):
            outputs.append(SplittingModel(Model(), switch)(positions=positions))
    assert torch.equal(*outputs) and torch.equal(outputs[1][:, 4:], TABLE[positions])


def test_its_runner_gets_a_second_builder_and_cuts_only_between_requests(ascend):
    class NpuRunner(StandInRunner):
        def initialize_attn_backend(self):
            backend = SimpleNamespace(get_builder_cls=lambda: Echo)
            self.attn_groups = [[AttentionGroup(backend, ["layer"], None, 0, [Echo()])]]

    extended = with_additions(Runner, NpuRunner())
    extended.initialize_attn_backend()
    ((_, builder),) = extended.afd_builders
    assert len(set(builder._builders)) == 2
    assert extended._afd_plan(np.array([3, 17]), CUDAGraphMode.NONE, 20).cut == 3


def test_the_second_halfs_thread_takes_the_device_and_the_stream(install_stand_in):
    device, seen = SimpleNamespace(type="npu", index=3), threading.local()
    functions = {
        "current_stream": lambda device: f"stream of {device.index}",
        "set_device": lambda device: setattr(seen, "device", device),
        "set_stream": lambda stream: setattr(seen, "stream", stream),
    }
    install_stand_in({"torch_npu": {"npu": SimpleNamespace(**functions)}})
    bind = NpuBackend(device).stream_binder()
    _, second = MicroBatchSwitch().run(lambda: None, lambda: (bind(), seen.device, seen.stream))
    assert second[1:] == (device, "stream of 3")


def test_start_up_warns():
    with mock.patch.object(npu, "log") as log:
        npu.Support().check_micro_batches(None)
    assert "never run on an NPU" in log.warning.call_args.args[0]


@pytest.mark.slow
def test_every_field_that_its_runner_fills_is_cut_or_needs_no_cut():
    declared = find(module(METADATA), "AscendCommonAttentionMetadata")
    added = {field.target.id for field in nodes(declared, ast.AnnAssign)}
    (made,) = calls(find(module(RUNNER), "NPUModelRunner"), "AscendCommonAttentionMetadata")
    filled = added & {keyword.arg for keyword in made.keywords}
    of_any_part = {"attn_state", "decode_token_per_req"}
    for_full_graphs, refused = {"actual_seq_lengths_q"}, {"context_parallel_metadata"}
    refused |= {"positions_cpu", "req_ids_tensor", "token_to_req"}  # Sparse attention.
    cut = {*npu.REQUEST_FIELDS, "num_input_tokens", "positions"}
    assert filled == cut | of_any_part | for_full_graphs | refused


@pytest.mark.slow
def test_it_keeps_its_builders_tables_and_graphs_where_we_look():
    def text(*path):
        return ast.unparse(find(module(path[0]), *path[1:]))

    made = text(RUNNER, "NPUModelRunner", "initialize_attn_backend")
    assert "(kv_cache_spec, layer_names, self.vllm_config, self.device)" in made
    assert "attn_group.get_metadata_builder(ubid or 0)" in text(RUNNER, "NPUModelRunner")
    context = text("vllm_ascend.ascend_forward_context", "set_ascend_forward_context")
    assert all(
        f"forward_context.{name} = {name}" in context for name in ("num_tokens", "input_ids")
    )
    mla = text("vllm_ascend.attention.mla_v1", "AscendMLAMetadataBuilder")
    assert "decode=decode_metadata" in mla and mla.count("use_cache=True") == 1
    assert "use_cache=True" in text(
        "vllm_ascend.attention.mla_v1", "AscendMLAMetadataBuilder", "build_decode_metadata"
    )
    graphs = text("vllm_ascend.compilation.acl_graph", "ACLGraphWrapper", "__call__")
    assert "batch_descriptor = forward_context.batch_descriptor" in graphs
    assert "entry = self.concrete_aclgraph_entries[batch_descriptor]" in graphs
    table = text("vllm_ascend.worker.block_table", "BlockTable")
    assert "def get_numpy_array(self)" in table and "self.block_size = " in table
