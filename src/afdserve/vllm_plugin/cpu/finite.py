"""Keeps a token that is NaN or infinite from the tokens before it.

A causal mask gives later tokens a weight of 0, and 0 x NaN is NaN. The earlier tokens would be
spoilt, and the prefix cache would hand them to other requests. So they are computed apart.
"""

import torch


def finite_prefix(*inputs: torch.Tensor) -> int:
    """How many tokens precede the first that is not finite. Each input is [heads, tokens, ...]."""
    sums = sum(x.sum([0, *range(2, x.dim())], dtype=torch.float32) for x in inputs)
    return int(torch.as_tensor(sums).isfinite().cumprod(0).sum())
