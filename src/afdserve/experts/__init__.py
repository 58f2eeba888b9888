"""Expert computation: a plain reference, and the kernels that are tested against it."""

MAX_BATCH_REQUESTS = 32
FP8_BLOCK = 128
"""FP8 weights have a scale for each square of this size, and rows for each run of this length."""
