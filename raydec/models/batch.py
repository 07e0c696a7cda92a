"""Turns a plan's segments into the index tensors of one flat batch."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from raydec.core.scheduling.step_plan import Segment, StateUpdate
from raydec_kernels import PAGE_SIZE, AttentionMetadata


class ForwardBatch(NamedTuple):
    segments: list[Segment]
    tokens: Tensor  # [T]
    sampled: Tensor  # [R] the rows that need logits
    paged: AttentionMetadata
    ring: AttentionMetadata | None  # for sliding layers
    spans: Tensor | None  # [S, 3] for recurrent layers
    padding_rows: Tensor | None = None  # [T] the row whose experts each row takes, so that padding wakes no others


def state_of(segment: Segment) -> StateUpdate:
    """A segment from outside a scheduler uses the first slot, and takes back none of its tokens."""
    return segment.state or StateUpdate(0, segment.start, segment.start + len(segment.tokens), not segment.start)


def _tensors(*lists: list[int], device: torch.device | None = None) -> tuple[Tensor, ...]:
    """Views of one buffer, since making a tensor costs more than filling one."""
    values = array("q")
    for each in lists:
        values.fromlist(each)
    return torch.frombuffer(values, dtype=torch.int64).to(device).split_with_sizes([len(each) for each in lists])


def build_attention_metadata(
    segments: list[Segment], tables: Sequence[Sequence[int]], skipped: Sequence[int], device: torch.device | None = None
) -> AttentionMetadata:
    """Each segment's table leaves out `skipped` tokens, and is a ring if it is too short."""
    positions: list[int] = []
    places: list[int] = []
    slots: list[int] = []
    table: list[int] = []
    starts, width = [0], max(map(len, tables))
    for segment, pages, missing in zip(segments, tables, skipped, strict=True):
        span, count = range(segment.start - missing, segment.start - missing + len(segment.tokens)), len(pages)
        positions += range(segment.start, span.stop + missing)
        places += span
        slots += [pages[place // PAGE_SIZE % count] * PAGE_SIZE + place % PAGE_SIZE for place in span]
        starts.append(len(places))
        table += pages
        table += [0] * (width - count)
    *vectors, pages_by_sequence = _tensors(positions, places, slots, starts, table, device=device)
    return AttentionMetadata(vectors[0], vectors[1], vectors[2], vectors[3], pages_by_sequence.view(-1, width))


def build_batch(segments: list[Segment], ring_pages: int, recurrent: bool) -> ForwardBatch:
    tokens: list[int] = []
    sampled: list[int] = []
    for segment in segments:
        tokens += segment.tokens
        sampled += range(len(tokens) - segment.num_sampled - segment.num_prompt_logprobs, len(tokens))
    paged, ring, spans = (
        build_attention_metadata(segments, [s.pages for s in segments], [s.num_evicted for s in segments]),
        None,
        None,
    )
    if ring_pages:
        firsts = [state_of(segment).state_slot * ring_pages for segment in segments]
        ring = build_attention_metadata(
            segments, [range(first, first + ring_pages) for first in firsts], [0] * len(segments)
        )
    if recurrent:
        spans = torch.tensor(
            [(state.state_slot, state.num_committed, state.commit_until) for state in map(state_of, segments)]
        )
    ids, rows = _tensors(tokens, sampled)
    return ForwardBatch(segments, ids, rows, paged, ring, spans)
