"""The portable platform's check of draft tokens."""

from types import SimpleNamespace

import torch

from afdserve.vllm_plugin.cpu.speculation import per_token, verify


def verified(drafts, counts, logits, temperature):
    sampling = SimpleNamespace(all_greedy=False, temperature=temperature, generators={})
    bonus = torch.full((len(counts), 1), 9)
    return verify(drafts, counts, max(counts), None, None, logits, bonus, sampling)


def test_greedy_requests_keep_drafts_up_to_the_first_wrong_one():
    logits = torch.eye(4)[[0, 1, 2, 3, 1]]
    out = verified(torch.tensor([0, 1, 2, 0, 1]), [2, 0, 3], logits, torch.zeros(3))
    assert out.tolist() == [[0, 1, 9, -1], [9, -1, -1, -1], [2, 3, -1, -1]]


def test_sampling_keeps_the_models_distribution_whatever_the_draft():
    torch.manual_seed(0)
    count, shares = 2000, torch.tensor([0.6, 0.3, 0.1])
    logits = shares.log().expand(count, -1)
    out = verified(torch.full((count,), 2), [1] * count, logits, torch.ones(count))
    torch.testing.assert_close(out[:, 0].bincount() / count, shares, atol=0.04, rtol=0)
    assert (out[:, 1] == 9).equal(out[:, 0] == 2)


def test_a_requests_setting_is_repeated_for_its_drafts():
    spread = per_token(torch.tensor([0.5, 2.0, 0.0]), torch.tensor([2, 2, 3]), 3, 0, 1)
    assert spread.tolist() == [0.5, 0.5, 1.0]
