"""Plain `vllm serve` on the portable platform, against transformers."""

import pytest

from tests.e2e import parity
from tests.integration.servers import SMALL, Servers

pytestmark = pytest.mark.engine
DP = ["--data-parallel-size", "2", "--api-server-count", "1"]
TP = ["--tensor-parallel-size", "2"]
EP = ["--enable-expert-parallel"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param("qwen3_6", DP + EP, id="dp_ep"),
        pytest.param("deepseek_v2_lite", DP, id="dp", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", TP, id="tp", marks=pytest.mark.slow),
        pytest.param("glm4_moe", TP + EP, id="tp_ep", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", DP + TP, id="dp_tp", marks=pytest.mark.slow),
    ],
)
def test_answers_match_transformers(checkpoint, name, flags):
    model = checkpoint(name)
    with Servers() as servers:
        servers.vllm_serve(model, *SMALL, "--language-model-only", *flags)
        servers.wait(servers.healthy)
        servers.assert_matches_transformers(model, engines=2 if DP[0] in flags else 1)
        # With one request, any other engine takes part with dummy steps.
        servers.assert_matches_transformers(model, parity.token_prompts()[:1])
