"""The sampling noise: a pure function of a 64-bit key and a token id, the same on every back end."""

import torch
from torch import Tensor

MASK = 0xFFFFFFFF
# Odd multipliers under 2^31, so that a product with a 32-bit value fits a signed 64-bit integer.
FIRST_MULTIPLIER = 0x21F0AAAD
SECOND_MULTIPLIER = 0x735A2D97


def _scramble(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * FIRST_MULTIPLIER) & MASK
    x = ((x ^ (x >> 15)) * SECOND_MULTIPLIER) & MASK
    return x ^ (x >> 15)


def exponential_noise(key: int, vocab: int) -> Tensor:
    """[vocab] float64 draws from Exp(1). Their negative logarithms are Gumbel noise."""
    bits = _scramble(_scramble(torch.arange(vocab) ^ (key & MASK)) ^ ((key >> 32) & MASK))
    return -torch.log1p(-(bits.double() + 0.5) / 2**32)
