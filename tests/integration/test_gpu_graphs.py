"""vLLM's CUDA graphs around the seam, where the end-to-end gate's prompts do not reach."""

import json

import pytest

from tests.e2e import parity
from tests.integration.servers import DBO, Servers

pytestmark = [pytest.mark.engine, pytest.mark.gpu]
FLAGS = ["--max-model-len", 4096, "--max-num-seqs", 16, "--kv-cache-memory-bytes", "1G"]
FLAGS += ["--gpu-memory-utilization", 0.02, "--no-enable-prefix-caching"]


def workload(url):
    """Prefills as long as a captured decode batch, tiny batches, and a long prefill between."""
    pool = [token for prompt in parity.token_prompts() for token in prompt] * 3
    waves = [[8], [16], [1], [2], [3], [1, 1, 1], [3000], [5] * 8, [7] * 5, [9] * 3]
    return [
        trace
        for wave, lengths in enumerate(waves)
        for trace in parity.collect(url, [pool[wave + 31 * i :][:n] for i, n in enumerate(lengths)])
    ]


@pytest.mark.parametrize(
    ("compilation", "flags", "counter"),
    [
        pytest.param({}, [], "graph_steps", id="full-and-piecewise"),
        pytest.param(
            {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}, DBO, "split_graph_steps", id="dbo"
        ),
    ],
)
def test_no_step_replays_the_wrong_graph(checkpoint, compilation, flags, counter):
    model = checkpoint("qwen3_moe")
    with Servers(0) as plain, Servers(0) as split:
        plain.vllm_serve(model, "--enforce-eager", *FLAGS)
        lanes = json.dumps({"afd": {"connector_extra_config": {"lane_tokens": 1000}}})
        split.afd_serve(
            model, "--compilation-config", json.dumps(compilation), "--additional-config", lanes,
            "--attention-devices", 0, "--ffn-devices", 0, *flags, *FLAGS,
        )  # fmt: skip
        plain.wait(plain.healthy)
        result = parity.compare(workload(plain.url), workload(split.url), "bfloat16")
        print(result)
        assert not result.problems
        split.assert_every_rank_worked(1, 1, "local", counter)
