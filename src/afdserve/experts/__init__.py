"""Expert computation: a plain reference, and the kernels that are tested against it."""

MAX_BATCH_REQUESTS = 64
STAGED_SHARE = 0.25
"""The most of a layer's experts that a prefill fetches ahead of it."""
FP8_BLOCK = 128
"""FP8 weights have a scale for each square of this size, and rows for each run of this length."""


def fp8_row_bytes(hidden_size: int) -> int:
    """An FP8 row has a byte for each value, then its float32 scales, then padding to 16 bytes."""
    size = hidden_size + 4 * (hidden_size // FP8_BLOCK)
    return size + -size % 16
