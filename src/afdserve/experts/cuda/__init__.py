"""Expert kernels for NVIDIA GPUs, in Triton. What they do not cover runs on vLLM's."""

from afdserve.experts.cuda.fused import FusedExperts

BANKS = (FusedExperts,)
