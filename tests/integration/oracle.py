"""Traces from transformers, in the form that `tests.e2e.parity` compares."""

import torch
from transformers import AutoConfig

from tests.e2e.checkpoints import model_class
from tests.e2e.parity import TOP


def transformers_traces(model_path, served):
    """What transformers, in float32, makes of the token sequences in the traces `served`.

    One pass scores a whole sequence. A generated token is replaced by transformers' own first
    choice, so the sequences are equal exactly when greedy decoding would give the same.
    """
    config = AutoConfig.from_pretrained(model_path)
    model = model_class(config).from_pretrained(model_path, dtype=torch.float32).eval()
    traces = []
    for trace in served:
        with torch.inference_mode():
            scores = model(input_ids=torch.tensor([trace["tokens"]])).logits[0, :-1].log_softmax(-1)
        prompt = trace["prompt_length"]
        tokens = trace["tokens"][:prompt] + scores[prompt - 1 :].argmax(-1).tolist()
        logprobs = [
            {str(t): float(row[t]) for t in [token, *row.topk(TOP).indices.tolist()]}
            for row, token in zip(scores, tokens[1:], strict=True)
        ]
        traces.append({"tokens": tokens, "prompt_length": prompt, "logprobs": logprobs})
    return traces
