"""Ragged paged attention, in one formulation for prefill, decode and verification.

Keys are cut into chunks at fixed positions, and chunk c belongs to lane c % LANES. Each lane keeps a running softmax
in a program of its own, and the lanes are merged in order. So a long context fills the device, the grid doesn't
depend on the context, and a row's bits don't depend on its batch.
"""

import triton
import triton.language as tl

from raydec_kernels.gpu.formats import from_fp8
from raydec_kernels.gpu.overlap import follow
from raydec_kernels.gpu.rows import PAGE

CHUNK = tl.constexpr(128)
_NO_PEAK = tl.constexpr(-3e38)  # finite, so that keys that a row can't see change nothing


@triton.jit
def _read(
    pages: tl.tensor, rows: tl.tensor, seen: tl.tensor, dims: tl.tensor, END: tl.constexpr, DOT: tl.constexpr
) -> tl.tensor:
    block = tl.load(pages + rows[:, None] + dims[None, :], seen[:, None] & (dims < END)[None, :], 0)
    if pages.dtype.element_ty == tl.uint8:
        block = from_fp8(block)
    return block.to(DOT)


@triton.jit(
    do_not_specialize=["sequences", "table_width", "sequence_stride", "page_stride"],
    do_not_specialize_on_alignment=["places", "starts", "page_table"],
)
def attend_lane(
    queries: tl.tensor, places: tl.tensor, starts: tl.tensor, page_table: tl.tensor, keys: tl.tensor, values: tl.tensor,
    sums: tl.tensor, peaks: tl.tensor, totals: tl.tensor, sequences: tl.tensor, table_width: tl.tensor,
    sequence_stride: tl.tensor, page_stride: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr, LANES: tl.constexpr,
    LEAD: tl.constexpr, LEAD_BLOCK: tl.constexpr, MAIN_BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    DOT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (row tiles, KV heads, lanes), where row = token * GROUP + query head in the group.

    A sequence's tiles start at its first row // ROWS + its index, which leaves room for a partial tile each.
    A head's first LEAD values are taken apart, so that a latent of 64 + 512 isn't padded to 1024.
    """
    follow(OVERLAP)
    tile, kv_head, lane = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    sequence = -1
    for first in range(0, sequences, 128):
        some = first + tl.arange(0, 128)
        begun = tl.load(starts + some, some < sequences, 0) * GROUP // ROWS + some <= tile
        sequence += tl.sum((begun & (some < sequences)).to(tl.int32), 0)
    begin, end = tl.load(starts + sequence) * GROUP, tl.load(starts + sequence + 1) * GROUP
    top = begin + (tile - sequence - begin // ROWS) * ROWS
    if top >= end:
        return
    live, rows = top + tl.arange(0, ROWS) < end, tl.minimum(top + tl.arange(0, ROWS), end - 1)
    heads = (rows // GROUP * KV_HEADS + kv_head) * GROUP + rows % GROUP
    place = tl.load(places + rows // GROUP).to(tl.int32)
    oldest, length = 0, tl.max(place, 0) + 1
    if WINDOW > 0:
        oldest = tl.maximum(tl.min(place, 0) + 1 - WINDOW, 0)
    main, lead = LEAD + tl.arange(0, MAIN_BLOCK), tl.arange(0, LEAD_BLOCK)
    query = tl.load(queries + heads[:, None] * SIZE + main[None, :], (main < SIZE)[None, :], 0.0).to(DOT)
    lead_query = tl.load(queries + heads[:, None] * SIZE + lead[None, :], (lead < LEAD)[None, :], 0.0).to(DOT)
    peak, total = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed, lead_mixed = tl.zeros((ROWS, MAIN_BLOCK), tl.float32), tl.zeros((ROWS, LEAD_BLOCK), tl.float32)
    first_chunk = oldest // CHUNK + (lane + LANES - oldest // CHUNK % LANES) % LANES
    each: tl.constexpr = CHUNK // KEYS
    for step in range(tl.cdiv(tl.maximum(tl.cdiv(length, CHUNK) - first_chunk, 0), LANES) * each):
        at = (first_chunk + step // each * (LANES - 1)) * CHUNK + step * KEYS + tl.arange(0, KEYS)
        seen = (at >= oldest) & (at < length)
        page = tl.load(page_table + sequence * sequence_stride + at // PAGE % table_width * page_stride, seen, 0)
        cached = ((page * KV_HEADS + kv_head) * PAGE + at % PAGE) * SIZE
        block = _read(keys, cached, seen, main, SIZE, DOT)
        scores = tl.dot(query, tl.trans(block), input_precision="ieee")
        if LEAD > 0:
            lead_block = _read(keys, cached, seen, lead, LEAD, DOT)
            scores = tl.dot(lead_query, tl.trans(lead_block), scores, input_precision="ieee")
        visible = at[None, :] <= place[:, None]
        if WINDOW > 0:
            visible &= at[None, :] > place[:, None] - WINDOW
        scores = tl.where(visible, scores * scale, float("-inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        rescale, weights = tl.exp(peak - highest), tl.exp(scores - highest[:, None])
        peak, total = highest, total * rescale + tl.sum(weights, 1)
        if values is not None:
            block = _read(values, cached, seen, main, SIZE, DOT)
        mixed = tl.dot(weights.to(DOT), block, mixed * rescale[:, None], input_precision="ieee")
        if LEAD > 0:
            lead_mixed = tl.dot(weights.to(DOT), lead_block, lead_mixed * rescale[:, None], input_precision="ieee")
    own, used = heads * LANES + lane, (live & (total > 0))[:, None]
    tl.store(peaks + own, peak, live)
    tl.store(totals + own, total, live)
    tl.store(sums + own[:, None] * SIZE + main[None, :], mixed, used & (main < SIZE)[None, :])
    if LEAD > 0:
        tl.store(sums + own[:, None] * SIZE + lead[None, :], lead_mixed, used & (lead < LEAD)[None, :])


@triton.jit
def merge_lanes(
    sums: tl.tensor, peaks: tl.tensor, totals: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    follow(OVERLAP)
    head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    lanes = head * LANES + tl.arange(0, LANES)
    peak, total = tl.load(peaks + lanes), tl.load(totals + lanes)
    highest, spare = tl.max(peak, 0), 0.0
    if sinks is not None:
        sink = tl.load(sinks + head % HEADS)
        highest = tl.maximum(highest, sink)
        spare = tl.exp(sink - highest)
    rescale = tl.exp(peak - highest)
    parts = tl.load(sums + lanes[:, None] * SIZE + dims[None, :], (total > 0)[:, None] & (dims < SIZE)[None, :], 0.0)
    merged = tl.sum(parts * rescale[:, None], 0) / (tl.sum(total * rescale, 0) + spare)
    tl.store(out + head * SIZE + dims, merged, dims < SIZE)
