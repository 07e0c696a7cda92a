"""The embedding lookup. It reads a matrix that is packed for the matmul, so a tied LM head needs no second copy."""

import numpy as np

from raydec_kernels.cpu.isa import LANES
from raydec_kernels.cpu.jit import kernel
from raydec_kernels.cpu.memory import as_f32, as_i16, as_i64, float_from_bits
from raydec_kernels.cpu.microkernels import BFLOAT16, BFLOAT16_PAIRS, FLOAT32, STRIP_COLS
from raydec_kernels.cpu.packing import column_offset


@kernel
def embed(
    tokens_ptr: int,  # [T]
    table_ptr: int,  # [V, H], packed into strips
    out_ptr: int,  # [T, H]
    num_tokens: int,
    vocab_size: int,
    hidden_size: int,
    encoding: int,
    scale: float,
) -> None:
    """Copies each token's embedding, times `scale`, to `out`."""
    num_steps = hidden_size // 2 if encoding == BFLOAT16_PAIRS else hidden_size
    for row in range(num_tokens):
        token = as_i64(tokens_ptr)[row]
        if not 0 <= token < vocab_size:
            raise IndexError("a token is outside the vocabulary")
        first_offset = column_offset(token // STRIP_COLS, token % STRIP_COLS, num_steps, encoding)
        for index in range(hidden_size):
            offset = first_offset + index * 2 * LANES
            if encoding == FLOAT32:
                value = as_f32(table_ptr)[offset]
            elif encoding == BFLOAT16_PAIRS:
                pair_offset = first_offset + index // 2 * 2 * LANES
                value = float_from_bits(as_i16(table_ptr)[2 * pair_offset + index % 2] << 16)
            elif encoding == BFLOAT16:
                value = float_from_bits(as_i16(table_ptr)[offset] << 16)
            else:  # float16: move the sign, exponent and mantissa into place, then correct the exponent's bias
                bits = as_i16(table_ptr)[offset]
                value = float_from_bits((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * np.float32(2.0**112)
            as_f32(out_ptr)[row * hidden_size + index] = value * np.float32(scale)
