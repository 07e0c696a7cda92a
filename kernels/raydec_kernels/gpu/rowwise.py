"""The simple operations that treat each token's row alone: the embedding lookup, the RMS norm and output gates."""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from raydec_kernels.gpu.elementwise import and_scalar, sigmoid, softplus
from raydec_kernels.gpu.launcher import Launcher, block_size_for
from raydec_kernels.gpu.pdl import wait_for_previous_kernel
from raydec_kernels.interface import PackedWeight

_BLOCK_SIZE = 1024  # elements per program, in the embedding and the gates
_MAX_NARROW_NORM_SIZE = 1024  # a norm of up to this many elements uses 2 warps, and a wider one uses 8


@triton.jit
def embed_kernel(
    tokens_ptr: tl.tensor,
    table_ptr: tl.tensor,  # [K blocks, V, BLOCK_K], as packed for the matmul
    out_ptr: tl.tensor,
    vocab_size: tl.tensor,
    hidden_size: tl.tensor,
    scale: tl.tensor,
    BLOCK_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (tokens, blocks of columns). A token id that is out of range gives zeros."""
    wait_for_previous_kernel(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    token = tl.load(tokens_ptr + row)
    offsets = ((columns // BLOCK_K).to(tl.int64) * vocab_size + token) * BLOCK_K + columns % BLOCK_K
    values = tl.load(table_ptr + offsets, and_scalar(columns < hidden_size, (token >= 0) & (token < vocab_size)), 0.0)
    tl.store(out_ptr + row * hidden_size + columns, values.to(tl.float32) * scale, columns < hidden_size)


def embed(launcher: Launcher, tokens: Tensor, table: PackedWeight, scale: float) -> Tensor:
    out = launcher.empty(len(tokens), table.in_features)
    codes = table.data.codes
    launcher.run(
        "embed",
        embed_kernel,
        (len(tokens), cdiv(table.in_features, _BLOCK_SIZE)),
        tokens.contiguous(),
        codes,
        out,
        table.out_features,
        table.in_features,
        float(scale),
        BLOCK_K=codes.shape[-1],
        BLOCK_SIZE=_BLOCK_SIZE,
    )
    return out


@triton.jit
def add_rms_norm_kernel(
    residual_ptr: tl.tensor,
    delta_ptr: tl.tensor,  # or None
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    residual_stride: tl.tensor,
    hidden_size: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program handles one whole row."""
    wait_for_previous_kernel(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_SIZE)
    mask = columns < hidden_size
    x = tl.load(residual_ptr + row * residual_stride + columns, mask, 0.0)
    if delta_ptr is not None:
        x += tl.load(delta_ptr + row * hidden_size + columns, mask, 0.0) * scale
        tl.store(residual_ptr + row * residual_stride + columns, x, mask)
    normed = x * tl.rsqrt(tl.sum(x * x, 0) / hidden_size + eps) * tl.load(weight_ptr + columns, mask, 0.0)
    tl.store(out_ptr + row * hidden_size + columns, normed, mask)


def add_rms_norm(
    launcher: Launcher, residual: Tensor, delta: Tensor | None, scale: float, norm_weight: Tensor, eps: float
) -> Tensor:
    rows = residual if residual.stride(1) == 1 else residual.contiguous()
    num_tokens, hidden_size = rows.shape
    out = launcher.empty(num_tokens, hidden_size)
    launcher.run(
        "norm",
        add_rms_norm_kernel,
        (num_tokens,),
        rows,
        None if delta is None else delta.contiguous(),
        norm_weight,
        out,
        rows.stride(0),
        hidden_size,
        float(scale),
        eps,
        BLOCK_SIZE=block_size_for(hidden_size),
        num_warps=8 if hidden_size > _MAX_NARROW_NORM_SIZE else 2,
    )
    if rows is not residual:
        residual.copy_(rows)
    return out


@triton.jit(do_not_specialize=["numel"])
def gate_kernel(
    x_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    numel: tl.tensor,
    COLUMNS_PER_GATE: tl.constexpr,
    FUNCTION: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program handles one block of the flattened `x`."""
    wait_for_previous_kernel(USE_PDL)
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    logits = tl.load(logits_ptr + offsets // COLUMNS_PER_GATE, offsets < numel, 0.0)
    factor = softplus(logits) if FUNCTION == "softplus" else sigmoid(logits)
    if FUNCTION == "silu":
        factor *= logits
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets, offsets < numel, 0.0) * factor, offsets < numel)


def gate(launcher: Launcher, x: Tensor, logits: Tensor, function: str) -> Tensor:
    out = launcher.empty(*x.shape)
    launcher.run(
        "gate",
        gate_kernel,
        (cdiv(x.numel(), _BLOCK_SIZE),),
        x.contiguous(),
        logits.contiguous(),
        out,
        x.numel(),
        COLUMNS_PER_GATE=x.shape[1] // logits.shape[1],
        FUNCTION=function,
        BLOCK_SIZE=_BLOCK_SIZE,
    )
    return out
