"""The instruction set that numba compiles for, and the tile sizes that fit its registers.

It is the host's, unless the environment variables NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name another.
"""

import platform

from numba.core import codegen, config

_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
HAS_FLOAT16_CONVERSION = IS_ARM or "+f16c" in _FEATURES  # whether one instruction converts float16 to float32

# LANES is the number of float32 values in a SIMD register. A tile's accumulators must fit in the registers, with room
# left for its operands. A matmul tile needs at least 2 registers per row. An attention tile needs 16 / LANES per row
# for each vector of 16 columns, and is as wide as ATTENTION_TILE_REGISTERS allows.
# INTEGER_DOT names the instruction that multiplies bytes (see `dot_products.py`).
if "+avx512f" in _FEATURES and "+avx512bw" in _FEATURES:
    ISA = "avx512"
    LANES = 16
    MATMUL_TILE_ROWS = 8
    INTEGER_TILE_ROWS = 8
    ATTENTION_TILE_ROWS = 6
    ATTENTION_TILE_REGISTERS = 24
    INTEGER_DOT = "vnni" if "+avx512vnni" in _FEATURES else "pmaddubsw"
elif "+avx2" in _FEATURES:
    ISA = "avx2"
    LANES = 8
    MATMUL_TILE_ROWS = 6
    INTEGER_TILE_ROWS = 4
    ATTENTION_TILE_ROWS = 6
    ATTENTION_TILE_REGISTERS = 12
    INTEGER_DOT = "vnni" if "+avxvnni" in _FEATURES else "pmaddubsw"
elif IS_ARM:
    ISA = "neon"
    LANES = 4
    MATMUL_TILE_ROWS = 12
    INTEGER_TILE_ROWS = 8
    ATTENTION_TILE_ROWS = 6
    ATTENTION_TILE_REGISTERS = 24
    INTEGER_DOT = "sdot" if "+dotprod" in _FEATURES else "none"
else:
    ISA = "generic"
    LANES = 4
    MATMUL_TILE_ROWS = 5
    INTEGER_TILE_ROWS = 2
    ATTENTION_TILE_ROWS = 2
    ATTENTION_TILE_REGISTERS = 8
    INTEGER_DOT = "none"

HAS_BFLOAT16_DOT = ISA == "avx512" and "+avx512bf16" in _FEATURES
