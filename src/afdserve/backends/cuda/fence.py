"""A fence between a kernel's writes, which Triton's language has no word for."""

import triton
import triton.language as tl


@triton.jit
def system_fence():  # type: ignore[no-untyped-def]
    """Whoever sees this thread's later writes, even on the host, sees all that it has seen."""
    tl.inline_asm_elementwise("fence.acq_rel.sys; // $0", "=r", [], tl.int32, False, 1)
