"""Expert computation: a plain reference, and the kernels that are tested against it."""

MAX_BATCH_REQUESTS = 32
