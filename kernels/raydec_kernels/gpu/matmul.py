"""Dense and grouped matmul over float or packed weights.

Weights are the tensor cores' tall operand and tokens the narrow one, so that 1 token and 512 use the same
instruction. Inputs are summed in `splits` fixed runs, which are then added in order: by programs of their own when
there are few tokens, and by one program otherwise. Either way a row gets the same bits.
"""

import triton
import triton.language as tl

from raydec_kernels.gpu.experts import pairs_of
from raydec_kernels.gpu.formats import provided, sigmoid
from raydec_kernels.gpu.overlap import follow
from raydec_kernels.gpu.unpacking import dequantize

BLOCK_K = tl.constexpr(128)


@triton.jit
def _block(table: tl.tensor, first: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(table + first * WIDTH + (rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]))


@triton.jit
def _sum_run(
    x: tl.tensor, live: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, piece: tl.tensor,
    rows: tl.tensor, split: tl.tensor, splits: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
    KIND: tl.constexpr, GROUP: tl.constexpr, DOT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One run of the inputs: [outputs, tokens]."""
    blocks, total = tl.cdiv(inputs, BLOCK_K), tl.zeros((rows.shape[0], x.shape[0]), tl.float32)
    for block in range(split * blocks // splits, (split + 1) * blocks // splits):
        first, k = (piece * blocks + block).to(tl.int64) * outputs, tl.arange(0, BLOCK_K) + block * BLOCK_K
        columns = tl.load(x[None, :] + k[:, None], live[None, :] & (k < inputs)[:, None], 0.0).to(DOT)
        if KIND == "float":
            weights = _block(codes, first, rows, BLOCK_K)
        else:
            weights = dequantize(
                _block(codes, first, rows, BLOCK_K // (2 if KIND == "fp8" else 4)),
                None if scales is None else _block(scales, first, rows, BLOCK_K // GROUP),
                None if zeros is None else _block(zeros, first, rows, BLOCK_K // GROUP),
                KIND,
                DOT,
            )
        total = tl.dot(weights, columns, total, input_precision="ieee")
    return total


@triton.jit
def _write(
    total: tl.tensor, rows: tl.tensor, factors: tl.tensor, biases: tl.tensor, targets: tl.tensor,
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
    columns = tl.program_id(1) * total.shape[1] + tl.arange(0, total.shape[1])
    tl.store(targets[:, None] + columns[None, :], total, live[:, None] & (columns < outputs)[None, :])


@triton.jit(do_not_specialize=["tokens", "sharers", "pairs", "first_held", "held", "splits"])
def multiply(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, factors: tl.tensor, biases: tl.tensor,
    chosen: tl.tensor, order: tl.tensor, tiles: tl.tensor, partials: tl.tensor, arrivals: tl.tensor, out: tl.tensor,
    first_held: tl.tensor, held: tl.tensor, splits: tl.tensor,
    tokens: tl.tensor, sharers: tl.tensor, pairs: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
    token_stride: tl.tensor, piece_stride: tl.tensor, alpha: tl.tensor, limit: tl.tensor,
    KIND: tl.constexpr, GROUP: tl.constexpr, DOT: tl.constexpr, ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, MOST_SPLITS: tl.constexpr, TOP_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (token tiles, output tiles, splits with `partials` or else 1). `out` has `pairs` rows.

    Those are each token's pieces, or else its `chosen` experts, of which `sharers` read each row of x. Many such
    pairs come sorted into `tiles`. Where the tokens fit one tile, each expert's first pair takes in its others.
    """
    follow(OVERLAP)
    members = tl.arange(0, TOKENS)
    if tiles is not None:
        tile = tiles + 1 + 3 * tl.program_id(0)
        piece, begin, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        if tl.program_id(0) >= tl.load(tiles):
            return
        live = members < count
        targets = tl.load(order + begin + members, live, 0).to(tl.int64)
        sources = x + targets // sharers * token_stride
    elif chosen is not None:
        expert = tl.load(chosen + tl.program_id(0))
        targets = pairs_of(expert, chosen, pairs, TOKENS, TOP_K)
        piece, live = (expert - first_held).to(tl.int32), targets < pairs
        if (tl.min(targets, 0) != tl.program_id(0)) | (piece < 0) | (piece >= held):
            return
        sources = x + targets // sharers * token_stride
    else:
        each = tl.cdiv(tokens, TOKENS)
        piece, token = tl.program_id(0) // each, (tl.program_id(0) % each * TOKENS + members).to(tl.int64)
        live, targets = token < tokens, token * (pairs // tokens) + piece
        sources = x + token * token_stride + piece.to(tl.int64) * piece_stride
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    rows = tl.minimum(columns, outputs - 1)
    if partials is not None:
        own = _sum_run(
            sources, live, codes, scales, zeros, piece, rows, tl.program_id(2), splits, outputs, inputs,
            KIND, GROUP, DOT,
        )  # fmt: skip
        at = partials + targets[:, None] * outputs + columns[None, :]
        inside = live[:, None] & (columns < outputs)[None, :]
        tl.store(at + tl.program_id(2) * pairs * outputs, tl.trans(own), inside)
        tl.debug_barrier()  # so that the count vouches for every thread's store
        counter = arrivals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(counter, 1) != splits - 1:
            return
        tl.store(counter, 0)  # the last to arrive adds up, and leaves the count as it found it
        total = tl.load(at, inside, 0.0, cache_modifier=".cg")
        for split in tl.static_range(1, MOST_SPLITS):
            total += tl.load(at + split * pairs * outputs, provided(inside, split < splits), -0.0, cache_modifier=".cg")
    else:
        sums = tl.full((OUTPUTS, TOKENS), -0.0, tl.float32)
        for split in range(splits if MOST_SPLITS > 1 else 1):
            sums += _sum_run(
                sources, live, codes, scales, zeros, piece, rows, split, splits, outputs, inputs, KIND, GROUP, DOT
            )
        total = tl.trans(sums)
    targets = out + targets * (outputs if ACTIVATION == "none" else outputs // 2)
    _write(total, piece * outputs + rows, factors, biases, targets, live, outputs, alpha, limit, ACTIVATION)
