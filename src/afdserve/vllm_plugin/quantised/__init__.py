"""Quantised checkpoints on the CPU, where vLLM has no kernels for them.

vLLM is told that the model is not quantised, and its loaders are given each quantised matrix as
one tensor that is read on demand. A dense layer copies it, which dequantises it. An expert layer
takes its codes instead, and keeps them packed.
"""
