"""Real granite, quantised here, is as near its dequantised twin as bfloat16's rounding allows.

It needs AFD_GSM8K_DIR, which `python -m tests.e2e.downloads gsm8k FOLDER` fills.
"""

import collections
import json
import re
import shutil
from pathlib import Path

import openai
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.e2e.downloads import MODEL_FILES
from tests.e2e.settings import read_settings
from tests.integration.servers import Servers
from tests.integration.test_serve import GRANITE
from tests.quantised.checkpoints import Twins
from tests.quantised.writers import LAYOUTS

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.timeout(3600)]
SAMPLES, TOP = 6, 100
FLAGS = ["--dtype", "bfloat16", "--max-model-len", 512, "--kv-cache-memory-bytes", "128M"]


def write(writer, weight):
    """Granite stacks its experts."""
    if weight.dim() == 2:
        return writer(weight.float())
    stored, values = zip(*(writer(matrix.float()) for matrix in weight), strict=True)
    return {name: torch.stack([x[name] for x in stored]) for name in stored[0]}, torch.stack(values)


@pytest.fixture(scope="module", params=["fp8_block", "compressed_int4"])
def twins(request, tmp_path_factory):
    """A file for each layer, so that neither is ever whole in memory."""
    (writer, settings), folder = LAYOUTS[request.param], tmp_path_factory.mktemp("granite")
    source = Path(snapshot_download(GRANITE, allow_patterns=MODEL_FILES))
    twins, layers = Twins(folder / "quantised", folder / "twin"), collections.defaultdict(dict)
    for name, weight in load_file(source / "model.safetensors").items():
        layers[re.sub(r"\D", "", name) or "rest"][name] = weight
    for path in twins:
        shutil.copytree(source, path, ignore=shutil.ignore_patterns("*.safetensors*"))
    torch.manual_seed(0)
    for layer, twin in layers.items():
        model = dict(twin)
        for name in [name for name in twin if name.endswith(("_proj.weight", "_linear.weight"))]:
            stored, twin[name] = write(writer, model.pop(name))
            model |= {name.removesuffix("weight") + suffix: x for suffix, x in stored.items()}
        for path, tensors in zip(twins, (model, twin), strict=True):
            save_file(tensors, path / f"{layer}.safetensors", {"format": "pt"})
        twin.update(dict.fromkeys(twin))
    files = {name: f"{layer}.safetensors" for layer, names in layers.items() for name in names}
    index = {"metadata": {}, "weight_map": files}
    (twins.twin / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (twins.model / "config.json").write_text(json.dumps(config))
    yield twins
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def texts():
    if (folder := read_settings()[0].gsm8k_dir) is None:
        pytest.skip("needs AFD_GSM8K_DIR")
    samples = map(json.loads, (folder / "test.jsonl").read_text().splitlines()[:SAMPLES])
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    return [tokenizer.encode(f"{x['question']}\n{x['answer']}") for x in samples]


def log_probabilities(twin, dtype, texts):
    model = AutoModelForCausalLM.from_pretrained(twin, dtype=dtype, experts_implementation="eager")
    with torch.inference_mode():
        logits = [model(torch.tensor([tokens])).logits[0, :-1] for tokens in texts]
    return torch.cat(logits).float().log_softmax(-1)


@pytest.fixture(scope="module")
def references(texts, twins):
    return [log_probabilities(twins.twin, x, texts) for x in (torch.float32, torch.bfloat16)]


def served(servers, texts):
    client = openai.OpenAI(base_url=f"{servers.url}/v1", api_key="none", timeout=1800)
    ask = {"model": "", "max_tokens": 1, "extra_body": {"prompt_logprobs": TOP}}
    replies = client.completions.create(prompt=texts, **ask).choices
    rows = [
        sorted(((entry["logprob"], int(token)) for token, entry in position.items()))[-TOP:]
        for reply in replies
        for position in reply.prompt_logprobs[1:]
    ]
    values, tokens = torch.tensor(rows, dtype=torch.float64).unbind(-1)
    return values, tokens.long()


def mean_kl(exact, values, tokens):
    """Over the `TOP` likeliest tokens at each position, with all others as one more."""
    p, q = (x.double().exp() for x in (exact.gather(1, tokens), values))
    p, q = (torch.cat([x, (1 - x.sum(1, keepdim=True)).clamp(min=1e-6)], 1) for x in (p, q))
    return float((p * (p / q).log()).sum(1).mean())


@pytest.mark.parametrize("exact_activations", ["0", "1"])
def test_it_is_no_further_from_its_twin_than_bfloat16_is(
    texts, twins, references, exact_activations, monkeypatch
):
    monkeypatch.setenv("AFD_EXACT_ACTIVATIONS", exact_activations)
    with Servers() as servers:
        servers.afd_serve(twins.model, "--max-logprobs", TOP, *FLAGS)
        ours = mean_kl(references[0], *served(servers, texts))
    rounding = mean_kl(references[0], *references[1].topk(TOP))
    print(f"RESULT KL {ours:.5f}, and {rounding:.5f} in bfloat16, at {len(references[0])} tokens")
    assert ours <= rounding and not servers.logged("is dequantised")
