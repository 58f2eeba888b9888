"""What the tests of the runner's additions share. No engine starts."""

from types import SimpleNamespace
from unittest import mock

import torch

from afdserve.exchange.control.messages import StepCounters
from afdserve.vllm_plugin.attention.micro_batches import MicroBatchSwitch
from afdserve.vllm_plugin.seam import Seam

MAX_REQUESTS = 16


class Echo:
    """A metadata builder that returns what it is given."""

    supports_update_block_table = False

    def __init__(self, *args):
        pass

    def build(self, common_prefix_len, common_attn_metadata):
        return common_attn_metadata

    def build_for_cudagraph_capture(self, common_attn_metadata):
        return common_attn_metadata


class StandInRunner:
    """The settings that the additions read: decode steps split from 4 tokens, others from 12."""

    device, max_num_reqs, uniform_decode_query_len = torch.device("cpu"), MAX_REQUESTS, 1
    parallel_config = SimpleNamespace(dbo_decode_token_threshold=4, dbo_prefill_token_threshold=12)
    model_config = SimpleNamespace(is_hybrid=False, hf_text_config=None)
    vllm_config = SimpleNamespace(speculative_config=None)
    cache_config = SimpleNamespace(enable_prefix_caching=False)


def with_additions(additions, runner):
    """As `extend` leaves it, but for the model, and with an exchange that only records."""
    runner.__class__ = type("Runner", (additions, type(runner)), {})
    exchange = mock.MagicMock(counters=StepCounters(), lanes=[mock.Mock(), mock.Mock()])
    runner.afd_seam, runner.afd_builders = Seam(exchange, MicroBatchSwitch()), []
    return runner
