"""Dense and grouped matmul over float or packed weights.

Weights are the tensor cores' tall operand and tokens the narrow one, so that 1 token and 512 use the same
instruction. Inputs are summed in `splits` fixed runs, which are then added in order: by programs of their own when
there are few tokens, and by one program otherwise. Either way a row gets the same bits.
"""

import triton
import triton.language as tl

from raydec_kernels.gpu.formats import from_fp4, from_fp8, sigmoid

BLOCK_K = tl.constexpr(128)
_HALF = tl.constexpr(64)


@triton.jit
def _scaled(
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, first: tl.tensor, KIND: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """`values` [N, K] times their groups' scales. `first` [N] is where each row's start."""
    height: tl.constexpr = values.shape[0]
    width: tl.constexpr = values.shape[1]
    at = first[:, None] + tl.arange(0, width // GROUP)[None, :]
    grouped = tl.reshape(values.to(tl.float32), (height, width // GROUP, GROUP))
    stored = tl.load(scales + at)
    if KIND == "nvfp4":
        stored = from_fp8(stored)
    if zeros is not None:
        grouped -= tl.load(zeros + at).to(tl.float32)[:, :, None]
    elif KIND == "int4":
        grouped -= 8.0
    return tl.reshape(grouped * stored.to(tl.float32)[:, :, None], (height, width))


@triton.jit
def _inputs(x: tl.tensor, live: tl.tensor, k: tl.tensor, inputs: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    return tl.load(x[None, :] + k[:, None], live[None, :] & (k < inputs)[:, None], 0.0).to(DOT)


@triton.jit
def _add_block(
    total: tl.tensor, x: tl.tensor, live: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    rows: tl.tensor, block: tl.tensor, inputs: tl.tensor, padded: tl.tensor,
    KIND: tl.constexpr, GROUP: tl.constexpr, DOT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds one block of inputs into `total` [outputs, tokens]."""
    k = block * BLOCK_K
    if KIND == "float" or KIND == "fp8":
        span = k + tl.arange(0, BLOCK_K)
        weights = tl.load(codes + rows[:, None] * padded + span[None, :])
        if KIND == "fp8":
            weights = from_fp8(weights)
            if scales is not None:
                weights = _scaled(weights, scales, None, rows * (padded // GROUP) + k // GROUP, KIND, GROUP)
        total = tl.dot(weights.to(DOT), _inputs(x, live, span, inputs, DOT), total, input_precision="ieee")
    else:
        pairs = tl.load(codes + (rows * (padded // BLOCK_K) + block)[:, None] * _HALF + tl.arange(0, _HALF)[None, :])
        if KIND == "mxfp4":
            exponents = tl.load(scales + (rows * (padded // 32) + k // 32)[:, None] + tl.arange(0, 4)[None, :])
            columns = _inputs(x, live, k + tl.arange(0, BLOCK_K), inputs, DOT)
            if DOT == tl.bfloat16:
                total = tl.dot_scaled(pairs, exponents, "e2m1", columns, None, "bf16", total)
            else:
                total = tl.dot_scaled(pairs, exponents, "e2m1", columns, None, "fp16", total)
        else:
            for half in tl.static_range(2):  # a byte holds inputs 64 apart, so nothing is shuffled
                values, start = (pairs >> 4 * half) & 15, k + half * _HALF
                if KIND != "int4":
                    values = from_fp4(values)
                values = _scaled(values, scales, zeros, rows * (padded // GROUP) + start // GROUP, KIND, GROUP)
                columns = _inputs(x, live, start + tl.arange(0, _HALF), inputs, DOT)
                total = tl.dot(values.to(DOT), columns, total, input_precision="ieee")
    return total


@triton.jit
def _write(
    total: tl.tensor, rows: tl.tensor, factors: tl.tensor, biases: tl.tensor, out: tl.tensor, targets: tl.tensor,
    live: tl.tensor, outputs: tl.tensor, alpha: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """From `total` [tokens, outputs], in which gates and ups alternate."""
    if factors is not None:
        total *= tl.load(factors + rows)[None, :]
    if biases is not None:
        total += tl.load(biases + rows)[None, :]
    if ACTIVATION != "none":
        gate, up = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
        if ACTIVATION == "clamped":
            gate, up = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit) + 1.0
        total, outputs = gate * sigmoid(alpha * gate) * up, outputs // 2
    columns = tl.program_id(0) * total.shape[1] + tl.arange(0, total.shape[1])
    tl.store(out + targets[:, None] * outputs + columns[None, :], total, live[:, None] & (columns < outputs)[None, :])


@triton.jit(do_not_specialize=["tokens", "sharers", "splits"])
def multiply(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, factors: tl.tensor, biases: tl.tensor,
    order: tl.tensor, tiles: tl.tensor, partials: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, sharers: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, padded: tl.tensor, splits: tl.tensor,
    alpha: tl.tensor, limit: tl.tensor,
    KIND: tl.constexpr, GROUP: tl.constexpr, DOT: tl.constexpr, ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (output tiles, token tiles, splits or 1).

    With `tiles`, rows are the (token, expert) pairs in `order`, of which `sharers` read each row of x.
    """
    members = tl.arange(0, TOKENS)
    if tiles is not None:
        if tl.program_id(1) >= tl.load(tiles):
            return
        tile = tiles + 1 + 3 * tl.program_id(1)
        piece, live = tl.load(tile), members < tl.load(tile + 2)
        targets = tl.load(order + tl.load(tile + 1) + members, live, 0).to(tl.int64)
    else:
        each = tl.cdiv(tokens, TOKENS)
        piece, token = tl.program_id(1) // each, tl.program_id(1) % each * TOKENS + members
        live, targets = token < tokens, (piece * tokens + token).to(tl.int64)
    columns = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    rows, sources = piece.to(tl.int64) * outputs + tl.minimum(columns, outputs - 1), x + targets // sharers * inputs
    run, total = tl.cdiv(padded // BLOCK_K, splits), tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for split in range(tl.program_id(2), splits, tl.num_programs(2)):
        partial = tl.zeros((OUTPUTS, TOKENS), tl.float32)
        for block in range(split * run, tl.minimum((split + 1) * run, padded // BLOCK_K)):
            partial = _add_block(
                partial, sources, live, codes, scales, zeros, rows, block, inputs, padded, KIND, GROUP, DOT
            )
        total += partial
    if partials is not None:
        at = (tl.program_id(2) * tokens + targets)[:, None] * outputs + columns[None, :]
        tl.store(partials + at, tl.trans(total), live[:, None] & (columns < outputs)[None, :])
    else:
        _write(tl.trans(total), rows, factors, biases, out, targets, live, outputs, alpha, limit, ACTIVATION)


@triton.jit(do_not_specialize=["tokens", "splits"])
def add_splits(
    partials: tl.tensor, factors: tl.tensor, biases: tl.tensor, out: tl.tensor, tokens: tl.tensor, outputs: tl.tensor,
    splits: tl.tensor, alpha: tl.tensor, limit: tl.tensor,
    ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    targets = tl.arange(0, TOKENS)
    rows = tl.minimum(tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), outputs - 1)
    total, live = tl.zeros((TOKENS, OUTPUTS), tl.float32), targets < tokens
    for split in range(splits):
        total += tl.load(partials + (split * tokens + targets)[:, None] * outputs + rows[None, :], live[:, None], 0.0)
    _write(total, rows, factors, biases, out, targets, live, outputs, alpha, limit, ACTIVATION)
