"""Split steps under piecewise graphs, as `collective` and Ascend have them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import (
    BatchDescriptor,
    ForwardContext,
    get_forward_context,
    override_forward_context,
)

from afdserve.vllm_plugin.attention.micro_batches import Halves, SplittingModel
from afdserve.vllm_plugin.attention.runner import AttentionRunner, Step
from afdserve.vllm_plugin.devices.accelerator import MOE_OP
from tests.vllm_plugin.runners import StandInRunner, with_additions

EAGER, PIECES, FULL = CUDAGraphMode.NONE, CUDAGraphMode.PIECEWISE, CUDAGraphMode.FULL


def runner_with(splitting_ops):
    runner = with_additions(AttentionRunner, StandInRunner())
    runner.compilation_config = SimpleNamespace(splitting_ops=splitting_ops)
    runner.afd_builders = [None]
    return runner


@pytest.mark.parametrize(
    ("lens", "mode", "padded", "ops", "step"),
    [
        pytest.param([1] * 6, FULL, 8, [], (6, 8, 4, True), id="the-graphs-size-decides"),
        pytest.param([1] * 3, FULL, 4, [], (3, 4, 2, True), id="padded-to-the-threshold"),
        pytest.param([1] * 2, FULL, 2, [], (2, 2, None, True), id="below-the-threshold"),
        pytest.param([1] * 6, FULL, 16, [], (6, 6, 3, False), id="no-empty-half"),
        pytest.param([1] * 2, FULL, 16, [], (2, 2, None, False), id="nor-a-split-one-unsplit"),
        pytest.param([9, 7], FULL, 16, [], (16, 16, None, True), id="a-full-graph-for-prefills"),
        pytest.param([1] * 6, PIECES, 8, [MOE_OP], (6, 8, 4, True), id="pieces-take-turns"),
        pytest.param([1] * 6, PIECES, 8, [], (6, 6, 3, False), id="experts-inside-pieces"),
        pytest.param([5, 2], PIECES, 8, [MOE_OP], (7, 8, None, True), id="short-prefill"),
        pytest.param([14], PIECES, 16, [MOE_OP], (14, 14, 7, False), id="long-prefill"),
        pytest.param([1] * 6, EAGER, 6, [MOE_OP], (6, 6, 3, False), id="eager"),
    ],
)
def test_a_step_keeps_its_graph_only_if_that_was_cut_alike(lens, mode, padded, ops, step):
    assert runner_with(ops)._afd_plan(np.array(lens), mode, padded) == Step(*step)


class Piece:
    """Like a graph, it reads and writes where it did when it was captured."""

    def __init__(self, function, memory):
        self.function, self.memory, self.graphs, self.may_capture = function, memory, {}, True

    def __call__(self, values):
        context = get_forward_context()
        if context.cudagraph_runtime_mode != PIECES:
            return self.function(values)
        if context.batch_descriptor not in self.graphs:
            assert self.may_capture
            self.graphs[context.batch_descriptor] = values, self.memory(len(values))
        source, target = self.graphs[context.batch_descriptor]
        return target.copy_(self.function(source))


def test_each_half_replays_pieces_of_its_own():
    runner, inputs, freed = runner_with([MOE_OP]), torch.zeros(32), torch.zeros(32)
    seam = runner.afd_seam
    first = Piece(lambda values: values + 1, torch.zeros)
    last = Piece(lambda values: values * 2, lambda size: freed[:size])

    class Model(torch.nn.Module):
        def forward(self, positions):
            hidden = first(positions)
            seam.halves.switch()
            return last(hidden)

    model = SplittingModel(Model(), seam.halves, None, runner._afd_cut_to_capture)

    def step(size, metadata=None):
        context = ForwardContext({}, metadata, {}, None, PIECES, BatchDescriptor(size))
        with override_forward_context(context):
            return model(positions=inputs[:size]).tolist()

    with seam.dummy_run():
        for size in (32, 9, 8, 2):
            step(size)
    assert len(first.graphs) == 4 + 2 * 2, "no decode step has 32 tokens, and 2 are too few"
    first.may_capture = last.may_capture = False
    inputs.copy_(torch.arange(32))
    for size in (8, 9):
        wanted = [2 * (position + 1) for position in range(size)]
        assert step(size, {"layer": Halves(4, (None, None))}) == step(size) == wanted
