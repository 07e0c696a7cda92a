"""Builds the input tensors of one forward pass from the segments that the scheduler chose.

A batch is flat: the tokens of all segments are concatenated without padding, and each token is one row.
Shapes: T rows, S segments, R rows that need logits.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raydec.core.scheduling.step_plan import Segment, StateUpdate
from raydec_kernels import PAGE_SIZE, AttentionMetadata

STATE_SPAN_WIDTH = 3  # see `ForwardBatch.state_spans`


class ForwardBatch(NamedTuple):
    """The inputs of one forward pass, which all layers share."""

    segments: list[Segment]
    tokens: Tensor  # [T] token ids
    logits_indices: Tensor  # [R] the rows that need logits
    paged: AttentionMetadata  # for full-attention layers
    ring: AttentionMetadata | None  # for sliding-window layers
    # [S, 3] for recurrent layers: each segment's state slot, and the tokens committed to it before and after the pass.
    state_spans: Tensor | None
    # [T] in a batch padded for a CUDA graph: the row whose routing each row uses. A padding row points at a real row,
    # so that it activates no further experts.
    routing_source_rows: Tensor | None = None
    carried: dict[str, Any] | None = None  # what a layer leaves for later layers in the same pass


def state_update_of(segment: Segment) -> StateUpdate:
    """The segment's state update. One built without a scheduler has none: it uses state slot 0 and commits in full."""
    return segment.state or StateUpdate(0, segment.start, segment.start + len(segment.tokens), not segment.start)


def _to_tensors(*lists: list[int], device: torch.device | None = None) -> tuple[Tensor, ...]:
    """Converts lists to int64 tensors. They share one buffer, since creating a tensor costs more than filling it."""
    values = array("q")
    for each in lists:
        values.fromlist(each)
    return torch.frombuffer(values, dtype=torch.int64).to(device).split_with_sizes([len(each) for each in lists])


class AttentionIndices(NamedTuple):
    """The vectors of an `AttentionMetadata`, as lists."""

    positions: list[int]
    cache_positions: list[int]
    slot_mapping: list[int]
    query_start_loc: list[int]


def attention_indices(
    segments: list[Segment], page_tables: Sequence[Sequence[int]], num_evicted: Sequence[int]
) -> AttentionIndices:
    """Maps each row to its position and its KV cache slot, given each segment's page table.

    `num_evicted[i]` is the number of earlier tokens whose pages `page_tables[i]` leaves out. A cache position past the
    end of a table wraps around to its start, which makes a short table a ring.

    For example, with the pages [7, 2] and 32 tokens evicted, the token at position 50 has the cache position 18. That
    is offset 2 in the table's second page, so its slot is 2 * PAGE_SIZE + 2.
    """
    positions: list[int] = []
    cache_positions: list[int] = []
    slot_mapping: list[int] = []
    query_start_loc = [0]
    for segment, pages, evicted in zip(segments, page_tables, num_evicted, strict=True):
        end = segment.start + len(segment.tokens)
        num_pages = len(pages)
        in_cache = range(segment.start - evicted, end - evicted)
        positions += range(segment.start, end)
        cache_positions += in_cache
        slot_mapping += [pages[at // PAGE_SIZE % num_pages] * PAGE_SIZE + at % PAGE_SIZE for at in in_cache]
        query_start_loc.append(len(positions))
    return AttentionIndices(positions, cache_positions, slot_mapping, query_start_loc)


def build_attention_metadata(
    segments: list[Segment],
    page_tables: Sequence[Sequence[int]],
    num_evicted: Sequence[int],
    device: torch.device | None = None,
    table: Tensor | None = None,
) -> AttentionMetadata:
    """Returns `attention_indices` as tensors. If `table` is given, its first rows already hold the page tables."""
    flat_table: list[int] = []
    table_width = max(map(len, page_tables))
    if table is None:
        for pages in page_tables:
            flat_table += pages
            flat_table += [0] * (table_width - len(pages))
    tensors = _to_tensors(*attention_indices(segments, page_tables, num_evicted), flat_table, device=device)
    return AttentionMetadata(
        positions=tensors[0],
        cache_positions=tensors[1],
        slot_mapping=tensors[2],
        query_start_loc=tensors[3],
        page_table=tensors[4].view(-1, table_width) if table is None else table[: len(segments)],
    )


def ring_tables(segments: list[Segment], ring_pages: int) -> list[range]:
    """Returns each segment's page table for the sliding-window layers: the pages of its state slot's ring."""
    first_pages = [state_update_of(segment).state_slot * ring_pages for segment in segments]
    return [range(first, first + ring_pages) for first in first_pages]


def state_spans_of(segments: list[Segment]) -> list[tuple[int, int, int]]:
    return [(each.state_slot, each.num_committed, each.commit_until) for each in map(state_update_of, segments)]


def logit_rows(segments: list[Segment]) -> list[int]:
    """Returns the rows of the batch that need logits."""
    rows: list[int] = []
    end = 0
    for segment in segments:
        end += len(segment.tokens)
        rows += range(end - segment.num_sampled - segment.num_prompt_logprobs, end)
    return rows


def build_batch(segments: list[Segment], ring_pages: int, recurrent: bool, table: Tensor | None = None) -> ForwardBatch:
    """Builds a batch on the CPU, apart from `table`, which already holds the segments' page tables if it is given.

    `ring_pages` is the size of one state slot's ring, or 0 if the model has no sliding-window layers. `recurrent` says
    whether it has Gated DeltaNet layers.
    """
    page_tables = [segment.pages for segment in segments]
    paged = build_attention_metadata(segments, page_tables, [each.num_evicted for each in segments], table=table)
    ring = None
    if ring_pages:
        ring = build_attention_metadata(segments, ring_tables(segments, ring_pages), [0] * len(segments))
    state_spans = torch.tensor(state_spans_of(segments)) if recurrent else None
    tokens, logits_indices = _to_tensors([token for each in segments for token in each.tokens], logit_rows(segments))
    return ForwardBatch(segments, tokens, logits_indices, paged, ring, state_spans)
