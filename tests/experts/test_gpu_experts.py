"""The fused expert kernels against the plain reference, with every tile that they can choose."""

import re

import pytest
import torch

from afdserve.backends import backend_of
from afdserve.backends.cuda import HOPPER
from afdserve.experts.cuda.fused_large import MAX_EXPERTS
from afdserve.experts.cuda.fused_large.compiler import Sizes, build
from tests.experts import fused_cases

GPU = torch.device("cuda", 0)
SMALL = [((1,), 1), ((1, 2), 4), ((3, 1, 9), 16), ((37, 1), 48), ((1,), 96), ((90, 9), 128)]


def check(dtype, sizes, bound, hidden, width):
    if backend_of(GPU).capability != HOPPER:
        pytest.skip("other GPUs use vLLM's kernels")
    fused_cases.check(dtype, GPU, sizes, bound, hidden, width)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp8"])
@pytest.mark.parametrize(("sizes", "bound"), [*SMALL, ((200, 77, 400), 704)])
def test_requests_get_their_own_sums(dtype, sizes, bound):
    """The kernel for large batches does not take this width of row."""
    check(dtype, sizes, bound, hidden=1152, width=384)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp8"])
@pytest.mark.parametrize(("hidden", "width"), [(1280, 384), (256, 128)])
def test_large_batches_get_their_own_sums(dtype, hidden, width):
    """From one pick an expert to many tiles, through every width of product."""
    for size in (1, *range(20, 900, 40), 8000):
        check(dtype, (size, 3), 8192, hidden, width)
    for bound in (64, 128, 256, 512):
        check(dtype, (bound - 9, 9), bound, hidden, width)


@pytest.mark.parametrize("fp8", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_large_kernel_fits_in_registers_at_the_shape_it_was_tuned_for(fp8, monkeypatch):
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")  # What comes from the cache has no report.
    _, report = build(Sizes(128, 2048, 768, 8, 4096, fp8), torch.bfloat16)
    assert re.findall(r"(\d+) bytes spill", report) == ["0", "0"]
    assert "Performance Loss" not in report


@pytest.mark.slow
def test_the_large_kernel_fits_in_shared_memory_with_the_most_experts_and_the_longest_ring():
    code, _ = build(Sizes(MAX_EXPERTS, 256, 128, 8, 8192, fp8=True), torch.float16)
    assert b"large_experts" in code
