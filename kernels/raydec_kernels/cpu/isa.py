"""The vector unit that numba compiles for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override it."""

import platform

from numba.core import codegen, config

_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")

# LANES is the float32 lanes of a register. A tile's accumulators must fit the registers beside its
# operands: a matmul tile holds 2 a row, and an attention tile ATTENTION_SPAN * 16 / LANES a row.
if "+avx512f" in _FEATURES:
    ISA, LANES, MATMUL_ROWS, ATTENTION_ROWS, ATTENTION_SPAN = "avx512", 16, 8, 6, 4
elif "+avx2" in _FEATURES:
    ISA, LANES, MATMUL_ROWS, ATTENTION_ROWS, ATTENTION_SPAN = "avx2", 8, 6, 6, 1
elif IS_ARM:
    ISA, LANES, MATMUL_ROWS, ATTENTION_ROWS, ATTENTION_SPAN = "neon", 4, 12, 6, 1
else:
    ISA, LANES, MATMUL_ROWS, ATTENTION_ROWS, ATTENTION_SPAN = "generic", 4, 5, 2, 1

WIDENS_FLOAT16 = IS_ARM or "+f16c" in _FEATURES
