"""Lets a kernel be launched while the one before it runs, from sm_90 on. Most of a decode's take less than a launch."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow(OVERLAP: tl.constexpr) -> None:
    """Comes before a kernel touches memory. It waits for the kernel before to end, then lets the next one in."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
