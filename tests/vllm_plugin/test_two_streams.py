"""The order of a split graph's kernels, on streams that only record what precedes what."""

import contextlib
import itertools
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.forward_context import ForwardContext, get_forward_context, override_forward_context
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from afdserve.backends.cpu import CpuBackend
from afdserve.vllm_plugin.attention.micro_batches import Halves, MicroBatchSwitch, SplittingModel
from afdserve.vllm_plugin.attention.two_streams import TwoStreams, needs_one_stream

LAYERS = 3


class Stream:
    """An event is the set of kernels that are complete by then."""

    def __init__(self):
        self.done = frozenset()

    def record_event(self):
        return self.done

    def wait_event(self, event):
        self.done |= event


class Device(threading.local):
    Stream = Stream

    def __init__(self, first, before):
        self.current, self.before = first, before

    def current_stream(self):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        with mock.patch.object(self, "current", stream):
            yield

    def launch(self, *kernel):
        self.before[kernel] = self.current.done
        self.current.done |= {kernel}


def run_step(capturing=True):
    """For each kernel, those that are sure to precede it."""
    device, switch = Device(Stream(), {}), MicroBatchSwitch()

    class Model(torch.nn.Module):
        def forward(self, positions):
            for layer in range(LAYERS):
                device.launch("front", switch.current, layer)
                assert get_forward_context().attn_metadata["layer"] == switch.current
                device.launch("back", switch.current, layer)
                switch.routed()
                device.launch("dispatch", switch.current, layer)
                switch.switch()
            device.launch("front", switch.current, LAYERS)
            return positions

    model = SplittingModel(Model(), switch, TwoStreams(device))
    device.launch("inputs")
    with (
        override_forward_context(ForwardContext({}, {"layer": Halves(2, (0, 1))}, {})),
        mock.patch.object(CpuBackend, "capturing", return_value=capturing),
    ):
        assert model(positions=torch.arange(5)).tolist() == [0, 1, 2, 3, 4]
    device.launch("sampling")
    return device.before


def side_by_side(before):
    pairs = itertools.combinations(before, 2)
    return {(a, b) for a, b in pairs if a not in before[b] and b not in before[a]}


def test_a_front_runs_beside_the_other_halfs_back_and_only_dispatches_overlap_otherwise():
    assert {pair for pair in side_by_side(run_step()) if "dispatch" not in str(pair)} == {
        (("back", half, layer), ("front", 1 - half, layer + half))
        for half in range(2)
        for layer in range(LAYERS)
    }


def test_a_dispatch_is_not_waited_for_until_the_other_halfs_next_front():
    assert {pair for pair in side_by_side(run_step()) if "dispatch" in str(pair)} == {
        (("dispatch", half, layer), (part, 1 - half, layer + half))
        for half in range(2)
        for layer in range(LAYERS)
        for part in (("front", "back", "dispatch") if layer + half < LAYERS else ("front",))
    }


def test_an_eager_step_keeps_to_one_stream():
    assert not side_by_side(run_step(capturing=False))


def linear(kernel=None):
    layer = object.__new__(ReplicatedLinear)
    torch.nn.Module.__init__(layer)
    quantised = SimpleNamespace(fp8_linear=type(kernel or "", (), {})())
    layer.quant_method = quantised if kernel else UnquantizedLinearMethod()
    return layer


def holding(**attributes):
    module = torch.nn.Identity()
    vars(module).update(attributes)
    return module


class Custom(torch.nn.Module):
    pass


@pytest.mark.parametrize(
    ("layer", "settings", "cause"),
    [
        (linear(), {}, None),
        (linear("CutlassFp8BlockScaledMMKernel"), {}, None),
        (linear("MarlinFP8ScaledMMLinearKernel"), {}, "its ReplicatedLinear"),
        (Custom(), {}, "its Custom"),
        (holding(streams=[torch.Stream("cpu")]), {}, "its Identity"),
        (holding(topk_indices_buffer=torch.zeros(4)), {}, "state that its layers pass on"),
        (linear(), {"tensor": 2}, "tensor parallelism"),
        (linear(), {"keeps": True}, "resident experts"),
        (linear(), {"layers": 2}, "resident experts"),
        (linear(), {"drafts": True}, "speculative decoding"),
        (linear(), {"hybrid": True}, "linear attention"),
    ],
)
def test_whatever_the_halves_could_share_keeps_them_on_one_stream(layer, settings, cause):
    parallel = SimpleNamespace(tensor_parallel_size=settings.get("tensor", 1))
    exchange = SimpleNamespace(
        may_keep_experts=settings.get("keeps"),
        config=SimpleNamespace(resident_layers=settings.get("layers")),
    )
    config = SimpleNamespace(
        parallel_config=parallel,
        speculative_config=settings.get("drafts"),
        model_config=SimpleNamespace(is_hybrid=settings.get("hybrid")),
    )
    assert needs_one_stream(torch.nn.Sequential(layer), config, exchange) == cause
