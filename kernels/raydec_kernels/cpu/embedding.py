"""Reads rows out of a packed matrix, so that a tied embedding and head share one copy."""

import numpy as np

from raydec_kernels.cpu.isa import LANES
from raydec_kernels.cpu.jit import kernel
from raydec_kernels.cpu.memory import float_from_bits, floats, halves, ints
from raydec_kernels.cpu.packing import first_element
from raydec_kernels.cpu.tiles import BFLOAT16, FLOAT32, STRIP


@kernel
def embed(tokens: int, table: int, out: int, count: int, vocab: int, size: int, precision: int, scale: float) -> bool:
    """Returns False if a token is outside the table."""
    for row in range(count):
        token = ints(tokens)[row]
        if not 0 <= token < vocab:
            return False
        first = first_element(token // STRIP, token % STRIP, size, precision)
        for index in range(size):
            at = first + index * 2 * LANES
            if precision == FLOAT32:
                value = floats(table)[at]
            elif precision == BFLOAT16:
                value = float_from_bits(halves(table)[at] << 16)
            else:  # move float16's sign, exponent and mantissa into place, then correct the bias
                bits = halves(table)[at]
                value = float_from_bits((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * np.float32(2.0**112)
            floats(out)[row * size + index] = value * np.float32(scale)
    return True
