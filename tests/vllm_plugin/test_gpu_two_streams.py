"""A split graph on two streams, with the toy model's real lanes and FFN ranks."""

import functools

import pytest
import torch
from vllm.forward_context import ForwardContext, get_forward_context, override_forward_context

from afdserve.vllm_plugin.attention.micro_batches import Halves, MicroBatchSwitch, SplittingModel
from afdserve.vllm_plugin.attention.two_streams import TwoStreams
from tests import toy

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
TOKENS, CUT = 11, 4


class Model(torch.nn.Module):
    def __init__(self, exchange, switch):
        super().__init__()
        self.exchange, self.switch = exchange, switch

    def forward(self, positions, hidden, ids, shares):
        for layer in range(toy.LAYERS):
            hidden = get_forward_context().attn_metadata["layer"](hidden)
            self.switch.routed()
            hidden = hidden + self.exchange.compute(
                layer, hidden, ids, shares,
                lane=self.switch.current, meanwhile=self.switch.switch, split=True,
            )  # fmt: skip
        return hidden


@pytest.mark.parametrize("ffn_device", ["cuda:0", "cpu"])
def test_replays_give_the_reference_answers(ffn_device):
    with toy.Deployment(num_ffn_ranks=2) as deployment:
        for rank in range(2):
            deployment.ffn_process(rank, ffn_device)
        exchange, switch = deployment.attention(device=GPU, lanes=2), MicroBatchSwitch()
        model = SplittingModel(Model(exchange, switch), switch, TwoStreams(torch.cuda))
        inputs = dict(zip(("hidden", "ids", "shares"), toy.batch(TOKENS, 0, GPU), strict=True))
        step = functools.partial(model, positions=torch.arange(TOKENS, device=GPU), **inputs)
        graph, attention = torch.cuda.CUDAGraph(), Halves(CUT, (torch.tanh, torch.tanh))
        exchange.warm_up()
        with override_forward_context(ForwardContext({}, {"layer": attention}, {})):
            step()
            with torch.cuda.graph(graph):
                output = step()
        for seed in range(50):
            hidden, *routing = request = toy.batch(TOKENS, seed)
            for target, values in zip(inputs.values(), request, strict=True):
                target.copy_(values)
            exchange.ring()
            graph.replay()
            for layer in range(toy.LAYERS):
                hidden = hidden.tanh()
                hidden = hidden + toy.expected(layer, hidden, *routing)
            torch.testing.assert_close(output.cpu(), hidden, atol=1e-3, rtol=1e-3)
            exchange.check()
