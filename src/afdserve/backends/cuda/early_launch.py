"""Programmatic dependent launch: on Hopper, a kernel may start while the one before it runs.

Such a kernel calls `after_previous` before it touches what that one writes or reads. Until then
only older results are complete. Every program must call it, or a later kernel could overtake.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def after_previous(EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
