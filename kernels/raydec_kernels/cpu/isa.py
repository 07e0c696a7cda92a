"""The instruction set that numba compiles for, and the tile sizes that fit its registers.

It is the host's, unless the environment variables NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name another.
"""

import platform

from numba.core import codegen, config

_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
HAS_FLOAT16_CONVERSION = IS_ARM or "+f16c" in _FEATURES  # whether one instruction converts float16 to float32

# LANES is the number of float32 values in a SIMD register. A tile's accumulators must fit in the registers, with room
# left for its operands. A matmul tile needs 2 registers per row. An attention tile is ATTENTION_TILE_VECS vectors of
# 16 floats wide, so it needs ATTENTION_TILE_VECS * 16 / LANES registers per row.
if "+avx512f" in _FEATURES:
    ISA = "avx512"
    LANES = 16
    MATMUL_TILE_ROWS = 8
    ATTENTION_TILE_ROWS = 6
    ATTENTION_TILE_VECS = 4
elif "+avx2" in _FEATURES:
    ISA = "avx2"
    LANES = 8
    MATMUL_TILE_ROWS = 6
    ATTENTION_TILE_ROWS = 6
    ATTENTION_TILE_VECS = 1
elif IS_ARM:
    ISA = "neon"
    LANES = 4
    MATMUL_TILE_ROWS = 12
    ATTENTION_TILE_ROWS = 6
    ATTENTION_TILE_VECS = 1
else:
    ISA = "generic"
    LANES = 4
    MATMUL_TILE_ROWS = 5
    ATTENTION_TILE_ROWS = 2
    ATTENTION_TILE_VECS = 1
