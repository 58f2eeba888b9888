"""The fused expert kernels against the plain reference, with every tile that they can choose."""

import pytest
import torch

from afdserve.backends import backend_of
from afdserve.backends.cuda import HOPPER
from tests.experts import fused_cases

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp8"])
@pytest.mark.parametrize(
    ("sizes", "bound"),
    [((1,), 1), ((1, 2), 4), ((3, 1, 9), 16), ((37, 1), 48), ((1,), 96), ((200, 77, 400), 704)],
)
def test_requests_get_their_own_sums(dtype, sizes, bound):
    if backend_of(GPU).capability != HOPPER:
        pytest.skip("other GPUs use vLLM's kernels")
    fused_cases.check(dtype, GPU, sizes, bound, hidden=1280, width=384)
