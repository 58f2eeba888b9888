"""The checkpoints of the GPU tests let a fault show, as transformers computes them on the CPU."""

import pytest

from tests.e2e import parity
from tests.integration import variants
from tests.integration.oracle import transformers_traces

pytestmark = pytest.mark.slow
EXPERT, NEIGHBOUR = "layers.1.mlp.experts.3.", "layers.1.mlp.experts.4."
TOLERANCE = parity.TOLERANCE["bfloat16"]


def scores(model):
    prompts = parity.token_prompts()
    return transformers_traces(model, [{"tokens": p, "prompt_length": len(p)} for p in prompts])


def largest_difference(expected, model):
    return parity.compare(expected, scores(model), "bfloat16").worst


def dequantised(model, scale_of=lambda name: name):
    with variants.edited(model) as (tensors, config):
        del config["quantization_config"]
        scales = {name: tensors.pop(name) for name in list(tensors) if "_scale" in name}
        for name in (name for name in scales if "weight_scale" in name):
            scale, weight = scales[scale_of(name)], name.partition("_scale")[0]
            if scale.dim():
                scale = scale.repeat_interleave(variants.BLOCK, 0)
                scale = scale.repeat_interleave(variants.BLOCK, 1)
            tensors[weight] = tensors[weight].float() * scale
    return model


@pytest.mark.parametrize("scheme", ["block", "static"])
def test_one_expert_with_its_neighbours_larger_scales_shows(tmp_path, scheme):
    right = scores(dequantised(variants.fp8(tmp_path / "right", scheme)))
    assert largest_difference(right, variants.attentive(tmp_path / "unquantised")) < TOLERANCE
    wrong = variants.fp8(tmp_path / "wrong", scheme)
    dequantised(wrong, lambda name: name.replace(NEIGHBOUR, EXPERT))
    assert largest_difference(right, wrong) > TOLERANCE


@pytest.mark.parametrize("make", [variants.attentive, variants.with_draft_layer])
def test_one_wrong_expert_shows(tmp_path, make):
    right = scores(make(tmp_path))
    with variants.edited(tmp_path) as (tensors, _):
        for name in (name for name in tensors if EXPERT in name):
            tensors[name] = tensors[name.replace(EXPERT, NEIGHBOUR)].clone()
    assert largest_difference(right, tmp_path) > TOLERANCE


def test_a_wrong_context_shows(tmp_path):
    prompt = max(parity.token_prompts(), key=len)
    sequences = (prompt, [7] * (len(prompt) - 8) + prompt[-8:])
    requests = [{"tokens": tokens, "prompt_length": len(tokens)} for tokens in sequences]
    right, wrong = (
        [{"tokens": trace["tokens"][-7:], "prompt_length": 7, "logprobs": trace["logprobs"][-6:]}]
        for trace in transformers_traces(variants.attentive(tmp_path), requests)
    )
    assert parity.compare(right, wrong, "bfloat16").worst > TOLERANCE
