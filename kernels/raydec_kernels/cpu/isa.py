"""The instruction set that numba compiles for, and the tile sizes that fit its registers.

It is the host's, unless the environment variables NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name another.
"""

import platform

from llvmlite import binding as llvm
from numba.core import codegen, config

_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
HAS_FLOAT16_CONVERSION = IS_ARM or "+f16c" in _FEATURES  # whether one instruction converts float16 to float32

_SUM_OF_BYTE_PRODUCTS = """
define i32 @dot(<16 x i8> %a, <16 x i8> %b) {
  %wide_a = sext <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
"""


def has_sdot(cpu_name: str, features: list[str]) -> bool:
    """Returns whether LLVM uses `sdot` on this Arm CPU. The CPU's name may imply a feature that isn't listed."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64").create_target_machine(cpu_name, ",".join(features))
    return "sdot" in machine.emit_assembly(llvm.parse_assembly(_SUM_OF_BYTE_PRODUCTS))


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
    INTEGER_DOT = "sdot" if has_sdot(config.CPU_NAME or llvm.get_host_cpu_name(), _FEATURES) else "none"
else:
    ISA = "generic"
    LANES = 4
    MATMUL_TILE_ROWS = 5
    INTEGER_TILE_ROWS = 2
    ATTENTION_TILE_ROWS = 2
    ATTENTION_TILE_REGISTERS = 8
    INTEGER_DOT = "none"

HAS_BFLOAT16_DOT = ISA == "avx512" and "+avx512bf16" in _FEATURES
