"""Speculative decoding on the CPU: the tokens are the model's own, and drafts are accepted."""

import json
import re

import pytest

from tests.e2e import parity
from tests.integration.servers import DBO, SMALL, Servers
from tests.integration.variants import with_draft_layer

pytestmark = [
    pytest.mark.engine,
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.older_vllm("later ones do not speculate without Triton"),
]


def speculation(method, **settings):
    settings = {"method": method, "num_speculative_tokens": 2, **settings}
    return ["--speculative-config", json.dumps(settings)]


def drafted_and_accepted(servers):
    metrics = servers.get("/metrics")
    return tuple(
        sum(map(float, re.findall(rf"num_{kind}_tokens_total{{.*}} (\S+)", metrics)))
        for kind in ("draft", "accepted")
    )


def test_mtp_drafts_as_it_does_unsplit(tmp_path):
    model, counts = with_draft_layer(tmp_path), []
    for split in (True, False):
        with Servers() as servers:
            if split:
                servers.afd_serve(model, "--ffn", 2, *DBO, *speculation("mtp"), *SMALL)
            else:
                servers.vllm_serve(model, *speculation("mtp"), *SMALL)
                servers.wait(servers.healthy)
            servers.assert_matches_transformers(model)
            counts.append(drafted_and_accepted(servers))
            print(counts)
            if split:
                servers.assert_every_rank_worked(1, 2, "local", "split_steps")
    assert counts[0] == counts[1] and counts[0][0] > counts[0][1] > 0


def test_ngram_with_dbo_in_async_mode(checkpoint):
    model = checkpoint("qwen3_moe")
    with Servers() as servers:
        ngram = speculation("ngram", prompt_lookup_min=1, prompt_lookup_max=3)
        servers.afd_serve(model, "--async", *DBO, *ngram, *SMALL)
        servers.assert_matches_transformers(model, parity.token_prompts(), new_tokens=48)
        servers.assert_every_rank_worked(1, 1, "local", "split_steps")
        drafted, accepted = drafted_and_accepted(servers)
        assert drafted > accepted > 0
