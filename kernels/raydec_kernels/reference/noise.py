"""The sampling noise: a pure function of a 64-bit key and a token id, which every back end computes alike."""

import torch
from torch import Tensor

UINT32_MASK = 0xFFFFFFFF
# The hash's multipliers are odd and below 2^31, so a product with a 32-bit value fits a signed 64-bit integer.
FIRST_MULTIPLIER = 0x21F0AAAD
SECOND_MULTIPLIER = 0x735A2D97


def _hash32(x: Tensor) -> Tensor:
    """An xorshift-multiply hash of 32-bit integers."""
    x = ((x ^ (x >> 16)) * FIRST_MULTIPLIER) & UINT32_MASK
    x = ((x ^ (x >> 15)) * SECOND_MULTIPLIER) & UINT32_MASK
    return x ^ (x >> 15)


def exponential_noise(key: int, vocab_size: int) -> Tensor:
    """Returns float64 [vocab_size] samples of Exp(1). Their negative logarithms are Gumbel noise."""
    key_low = key & UINT32_MASK
    key_high = (key >> 32) & UINT32_MASK
    bits = _hash32(_hash32(torch.arange(vocab_size) ^ key_low) ^ key_high)
    uniform = (bits.double() + 0.5) / 2**32
    return -torch.log1p(-uniform)
