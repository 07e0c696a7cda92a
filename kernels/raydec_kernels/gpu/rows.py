"""Operations on one row at a time: embedding, norms, gates, and RoPE with the cache write."""

import triton
import triton.language as tl

from raydec_kernels.gpu.formats import provided, sigmoid, softplus, to_fp8
from raydec_kernels.gpu.overlap import follow
from raydec_kernels.interface import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def embed(
    tokens: tl.tensor, table: tl.tensor, out: tl.tensor, vocab: tl.tensor, size: tl.tensor,
    scale: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    follow(OVERLAP)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + row)
    at = ((columns // WIDTH).to(tl.int64) * vocab + token) * WIDTH + columns % WIDTH
    values = tl.load(table + at, provided(columns < size, (token >= 0) & (token < vocab)), 0.0)
    tl.store(out + row * size + columns, values.to(tl.float32) * scale, columns < size)


@triton.jit
def add_rms_norm(
    residual: tl.tensor, delta: tl.tensor, gain: tl.tensor, out: tl.tensor, stride: tl.tensor, size: tl.tensor,
    scale: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    follow(OVERLAP)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < size
    x = tl.load(residual + row * stride + columns, inside, 0.0)
    if delta is not None:
        x += tl.load(delta + row * size + columns, inside, 0.0) * scale
        tl.store(residual + row * stride + columns, x, inside)
    normed = x * tl.rsqrt(tl.sum(x * x, 0) / size + eps) * tl.load(gain + columns, inside, 0.0)
    tl.store(out + row * size + columns, normed, inside)


@triton.jit(do_not_specialize=["count"])
def gate(
    x: tl.tensor, logits: tl.tensor, out: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, FUNCTION: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    follow(OVERLAP)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    logit = tl.load(logits + at // WIDTH, at < count, 0.0)
    factor = softplus(logit) if FUNCTION == "softplus" else sigmoid(logit)
    if FUNCTION == "silu":
        factor *= logit
    tl.store(out + at, tl.load(x + at, at < count, 0.0) * factor, at < count)


@triton.jit
def _put(pages: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pages.dtype.element_ty == tl.uint8:
        tl.store(pages, to_fp8(values), mask)
    else:
        tl.store(pages, values, mask)


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def rope_store(
    qkv: tl.tensor, positions: tl.tensor, slots: tl.tensor, rotations: tl.tensor, gains: tl.tensor, keys: tl.tensor,
    values: tl.tensor, out: tl.tensor, width: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each query and key head of each row. A row whose slot is negative is padding."""
    follow(OVERLAP)
    token, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    source, inside, turned = qkv + token * width + head * SIZE, dims < SIZE, dims < 2 * HALF
    partners = tl.where(dims < HALF, dims + HALF, dims - HALF)
    x, partner = tl.load(source + dims, inside, 0.0), tl.load(source + partners, turned, 0.0)
    if gains is not None:
        gain, factor = gains + tl.where(head < HEADS, 0, SIZE), tl.rsqrt(tl.sum(x * x, 0) / SIZE + eps)
        x = x * factor * tl.load(gain + dims, inside, 0.0)
        partner = partner * factor * tl.load(gain + partners, turned, 0.0)
    cosines = rotations + tl.load(positions + token) * (2 * HALF) + dims % HALF
    x = x * tl.load(cosines, turned, 1.0) + tl.where(dims < HALF, -partner, partner) * tl.load(
        cosines + HALF, turned, 0.0
    )
    if head < HEADS:
        tl.store(out + (token * HEADS + head) * SIZE + dims, x, inside)
    else:
        slot = tl.load(slots + token)
        at = ((slot // PAGE * KV_HEADS + head - HEADS) * PAGE + slot % PAGE) * SIZE + dims
        _put(keys + at, x, provided(inside, slot >= 0))
        if values is not None:
            _put(values + at, tl.load(source + KV_HEADS * SIZE + dims, inside, 0.0), provided(inside, slot >= 0))


@triton.jit
def copy_rows(
    source: tl.tensor, target: tl.tensor, reads: tl.tensor, writes: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Either side may be pinned host memory."""
    follow(OVERLAP)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(source + tl.load(reads + tl.program_id(0)) * size + columns, columns < size)
    tl.store(target + tl.load(writes + tl.program_id(0)) * size + columns, row, columns < size)
