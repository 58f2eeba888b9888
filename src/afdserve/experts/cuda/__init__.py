"""Expert kernels for NVIDIA GPUs, in Triton and CUDA C++. What they lack runs on vLLM's."""

from afdserve.experts.cuda.fused import FusedExperts

BANKS = (FusedExperts,)
