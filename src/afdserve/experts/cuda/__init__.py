"""Expert kernels for NVIDIA GPUs, in Triton."""
