"""Gates on the output of attention, of a recurrence or of a shared expert."""

import numpy as np

from raydec_kernels.cpu.jit import helper, rare_kernel
from raydec_kernels.cpu.memory import floats
from raydec_kernels.cpu.threads import parallel
from raydec_kernels.interface import GATES

_SOFTPLUS, _SILU = GATES.index("softplus"), GATES.index("silu")


@helper
def sigmoid(x: float) -> float:
    return np.float32(1) / (np.float32(1) + np.exp(-x))


@helper
def softplus(x: float) -> float:
    return x if x > 20 else np.log1p(np.exp(x))


@parallel
def _gate_row(token: int, x: int, logits: int, out: int, gates: int, width: int, function: int) -> None:
    for gate in range(token * gates, (token + 1) * gates):
        logit = floats(logits)[gate]
        factor = softplus(logit) if function == _SOFTPLUS else sigmoid(logit)
        if function == _SILU:
            factor *= logit
        for index in range(gate * width, (gate + 1) * width):
            floats(out)[index] = floats(x)[index] * factor


@rare_kernel
def gate(pool: int, x: int, logits: int, out: int, tokens: int, gates: int, width: int, function: int) -> None:
    _gate_row(pool, tokens, (x, logits, out, gates, width, function))
