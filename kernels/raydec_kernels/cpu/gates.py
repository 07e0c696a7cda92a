"""Output gates, which scale the output of attention, of a Gated DeltaNet or of a shared expert."""

import numpy as np

from raydec_kernels.cpu.jit import helper, lazy_kernel
from raydec_kernels.cpu.memory import as_f32
from raydec_kernels.cpu.threads import parallel_for
from raydec_kernels.interface import GATE_FUNCTIONS

_SOFTPLUS = GATE_FUNCTIONS.index("softplus")
_SILU = GATE_FUNCTIONS.index("silu")
_SOFTPLUS_THRESHOLD = 20  # above this, softplus(x) is taken to be x, as in torch


@helper
def sigmoid(x: float) -> float:
    return np.float32(1) / (np.float32(1) + np.exp(-x))


@helper
def softplus(x: float) -> float:
    return x if x > _SOFTPLUS_THRESHOLD else np.log1p(np.exp(x))


@parallel_for
def _gate_task(
    token: int, x_ptr: int, logits_ptr: int, out_ptr: int, num_gates: int, columns_per_gate: int, function: int
) -> None:
    for gate_index in range(token * num_gates, (token + 1) * num_gates):
        logit = as_f32(logits_ptr)[gate_index]
        factor = softplus(logit) if function == _SOFTPLUS else sigmoid(logit)
        if function == _SILU:
            factor *= logit
        for index in range(gate_index * columns_per_gate, (gate_index + 1) * columns_per_gate):
            as_f32(out_ptr)[index] = as_f32(x_ptr)[index] * factor


@lazy_kernel
def gate(
    pool_ptr: int,
    x_ptr: int,  # [T, num_gates * columns_per_gate]
    logits_ptr: int,  # [T, num_gates]
    out_ptr: int,
    num_tokens: int,
    num_gates: int,
    columns_per_gate: int,
    function: int,  # an index into GATE_FUNCTIONS
) -> None:
    _gate_task(pool_ptr, num_tokens, (x_ptr, logits_ptr, out_ptr, num_gates, columns_per_gate, function))
