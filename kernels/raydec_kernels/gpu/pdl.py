"""Programmatic dependent launch (PDL), which from sm_90 on lets a kernel launch while the previous one still runs.

It matters because most kernels in a decode step take less time to run than to launch.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_previous_kernel(USE_PDL: tl.constexpr) -> None:
    """Waits for the previous kernel to finish, then lets the next one launch. Call it before any memory access."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
