"""The real granite checkpoint under `afd serve`, as `make serve` runs it."""

import os
import re
import signal

import openai
import psutil
import pytest

from tests.e2e import parity
from tests.integration.faults import samples
from tests.integration.servers import Servers

pytestmark = [pytest.mark.engine, pytest.mark.cold]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERT_BYTES = 24 * 32 * 3 * 1024 * 512 * 2


def test_granite_answers_like_transformers_and_ctrl_c_leaves_nothing():
    shared_before = set(os.listdir("/dev/shm"))
    with Servers() as servers:
        flags = ["--dtype", "float32", "--kv-cache-memory-bytes", "256M", "--max-model-len", 1024]
        launcher = servers.afd_serve(GRANITE, "--ffn-http-port", servers.spare_port, *flags)
        servers.wait(lambda: servers.logged(f"curl {servers.url}/v1/chat/completions"))

        chat = openai.OpenAI(base_url=f"{servers.url}/v1", api_key="none").chat.completions
        ask = {
            "model": GRANITE,
            "messages": [{"role": "user", "content": "The capital of France?"}],
        }
        chunks = list(chat.create(**ask, max_tokens=12, temperature=0, stream=True))
        assert len(chunks) > 2
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        sampling = {**ask, "max_tokens": 6, "temperature": 2, "top_p": 0.99}
        sampled = [chat.create(**sampling, seed=seed).choices[0] for seed in (1, 1, 2, 3)]
        assert sampled[0] == sampled[1] and len({one.message.content for one in sampled}) > 1

        servers.assert_matches_transformers(GRANITE, parity.text_prompts(), new_tokens=8)
        (attention,) = servers.assert_every_rank_worked(1, 1, "local").of("attention")
        assert psutil.Process(attention["pid"]).memory_full_info().uss < EXPERT_BYTES

        ours, ffn = (
            samples(servers.get("/metrics")),
            samples(servers.get("/metrics", servers.spare_port)),
        )
        assert ours["afd_attention_steps_total"] == attention["steps"]
        assert any(re.match("vllm:", name) for name in ours)
        assert ffn["afd_ffn_requests_total"] == 24 * attention["steps"]
        assert ffn["afd_ffn_expert_tokens_total"] == 8 * ffn["afd_ffn_batch_tokens_sum"]

        assert len(launcher.descendants()) >= 4
        launcher.process.send_signal(signal.SIGINT)
        assert launcher.process.wait(10) == 0
        assert launcher.descendants() == []
        assert not servers.logged("did not stop in time")
    assert set(os.listdir("/dev/shm")) <= shared_before
