"""Drafts from the target's hidden states, behind a suffix index.

Each request has a ring of keys for its latest tokens. Whatever the ring lacks is read from the target's store, so a
prefix hit, a restart or a skipped round changes no draft.
"""

import random
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raydec.core.sampling import SamplingParams
from raydec.core.scheduling.graph_buckets import BUCKETS
from raydec.core.scheduling.step_plan import Segment, StateUpdate
from raydec.core.speculation.proposal import DraftBudget, DraftRequest, DraftResult, worth_another_pass
from raydec.drafters.draft_sampler import LONG_MATCH, Draft, DraftSampler, SampledDraftToken
from raydec.drafters.ngram import NgramDrafter, propose_copy
from raydec.models.batch import ForwardBatch, build_batch
from raydec.models.capacity import PAGE_SIZE, CacheConfig, pages_for
from raydec.models.learned.head import Head
from raydec.models.learned.networks import BlockNetwork, ChainNetwork
from raydec.worker.cuda_graphs import CaptureFunction, GraphRunner
from raydec.worker.hidden_states import read_states, slots_of
from raydec.worker.sampler import upload

_CONTEXT_A_ROW = 4  # rows of context that cost about as much as one that passes through every sublayer
_CONTEXT_A_ROUND = 16384  # later requests wait for the next round, and copy meanwhile


@dataclass
class _Ring:
    slot: int
    filled: int = 0  # the position that its context reaches


class LearnedDrafter:
    def __init__(
        self,
        network: BlockNetwork | ChainNetwork,
        head: Head,
        picker: DraftSampler,
        cache_config: CacheConfig,
        window: int,
        capture: CaptureFunction | None,
    ) -> None:
        self._network, self._head, self._pick, self._window = network, head, picker, window
        self._chain, self._device = isinstance(network, ChainNetwork), network.kernels.device
        self._ring_pages, self._copier = cache_config.ring_pages(window), NgramDrafter()
        self._rings: dict[str, _Ring] = {}  # least recently used first
        self._free = list(reversed(range(cache_config.streams)))
        caches = [
            layer.attention.new_cache(network.kernels, cache_config, self._ring_pages) for layer in network.layers
        ]
        passes: list[Any] = [partial(network.absorb, caches), partial(network.draft, caches)]
        if network.kernels.name.startswith("gpu"):
            passes = [GraphRunner(work, self._device, capture, cache_config.streams, 1) for work in passes]
        self._absorb, self._draft = passes
        self.states = torch.empty(0)  # the store's rows, once they are attached

    def warm_up(self, width: int, max_length: int, streams: int) -> None:
        """Compiles, and on a GPU captures each size of pass, since a capture while serving would stall a step."""
        self.states, on_gpu = torch.zeros(PAGE_SIZE, width, device=self._device), self._device.type == "cuda"
        sizes = [(1, rows + 1 + self._chain) for rows in (BUCKETS if on_gpu else [1])]
        for count, length in sizes + [(count, 2) for count in range(2, streams + 1) if on_gpu]:
            tokens = random.Random(0).choices(range(64), k=min(length, max_length))
            draft_request = DraftRequest(
                "", tokens, 1, SamplingParams(seed=0), 0, 1, DraftBudget(), pages=[0] * pages_for(length)
            )
            self.propose([replace(draft_request, request_id=str(index)) for index in range(count)], 0.0)
            for index in range(count):
                self.release(str(index))

    @torch.inference_mode()
    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        proposals, drafts, missing, context = [], list[Draft](), [], 0
        for draft_request in draft_requests:
            copy = self._copier.copy(draft_request)
            wanted = copy.matched < LONG_MATCH and len(draft_request.tokens) > 1 and context < _CONTEXT_A_ROUND
            span = self._missing(draft_request)
            if (
                wanted
                and draft_request.budget
                and len(span) <= draft_request.budget.max_prefill_tokens * _CONTEXT_A_ROW
            ):
                drafts.append(
                    Draft(
                        draft_request,
                        draft_request.budget,
                        min(draft_request.depth, self._network.learned.most_drafts or draft_request.depth),
                    )
                )
                missing.append(span)
                context += len(span)
            elif copy.tokens:
                proposals.append(propose_copy(draft_request, copy))
        if not drafts:
            return DraftResult(proposals)
        self._fill([draft.draft_request for draft in drafts], missing)
        passes, rows = self._draft_chains(drafts) if self._chain else self._draft_blocks(drafts)
        backlog = sum(max(len(span) - draft.depth - 1, 0) for draft, span in zip(drafts, missing, strict=True))
        proposals += [draft.proposal() for draft in drafts]
        return DraftResult(proposals, passes, rows + context // _CONTEXT_A_ROW, backlog // _CONTEXT_A_ROW)

    def release(self, request_id: str) -> None:
        self._copier.release(request_id)
        if ring := self._rings.pop(request_id, None):
            self._free.append(ring.slot)

    def _missing(self, draft_request: DraftRequest) -> range:
        """The positions of context that its first pass sees, and that its ring lacks."""
        first_row, ring = len(draft_request.tokens) - 1 - self._chain, self._rings.get(draft_request.request_id)
        return range(max(ring.filled if ring else 0, first_row + 1 - self._window), first_row)

    def _batch(self, rows: list[tuple[DraftRequest, int, list[int]]]) -> ForwardBatch:
        """From each request's first position and tokens."""
        segments = [
            Segment(
                draft_request.request_id,
                tokens,
                start,
                [0],
                0,
                StateUpdate(self._rings[draft_request.request_id].slot, 0, 0, False),
            )
            for draft_request, start, tokens in rows
        ]
        return build_batch(segments, self._ring_pages, False)

    def _states(self, spans: list[tuple[DraftRequest, range]]) -> Tensor:
        return read_states(
            self.states,
            [slot for draft_request, span in spans for slot in slots_of(draft_request.pages, span)],
            self._device,
        )

    def _fill(self, draft_requests: list[DraftRequest], missing: list[range]) -> None:
        known = [self._rings.pop(draft_request.request_id, None) for draft_request in draft_requests]
        for draft_request, ring in zip(draft_requests, known, strict=True):
            if ring is None:  # preempted requests may hold every slot
                ring = _Ring(self._free.pop() if self._free else self._rings.pop(next(iter(self._rings))).slot)
            self._rings[draft_request.request_id], ring.filled = ring, len(draft_request.tokens) - 1
        pending, most = [pair for pair in zip(draft_requests, missing, strict=True) if pair[1]], BUCKETS[-1]
        while pending:
            taken, room = [], most
            while pending and room:
                draft_request, span = pending.pop()
                taken.append((draft_request, span[:room]))
                pending += [(draft_request, span[room:])] if span[room:] else []
                room -= len(taken[-1][1])
            rows = [
                (draft_request, span.start, draft_request.tokens[span.start + 1 : span.stop + 1])
                for draft_request, span in taken
            ]
            self._absorb(self._batch(rows), self._states(taken))

    def _add(self, draft: Draft, pick: SampledDraftToken, from_state: float | None) -> None:
        if self._head.confidence and from_state is not None and not pick.raced:
            previous = (draft.tokens or draft.draft_request.tokens)[-1]
            pick = pick._replace(confidence=self._head.confidence.chance(from_state, previous, pick.confidence))
        draft.add(pick)

    def _rows(self, tensor: Tensor, rows: list[int]) -> Tensor:
        return tensor.index_select(0, upload(torch.tensor(rows), self._device))

    def _draft_blocks(self, drafts: list[Draft]) -> tuple[int, int]:
        learned, head, masks = self._network.learned, self._head, [self._network.learned.mask_token]
        blocks = [
            (
                d.draft_request,
                len(d.draft_request.tokens) - 1,
                d.draft_request.tokens[-1:] + masks * (learned.block - 1),
            )
            for d in drafts
        ]
        hidden, _ = self._draft(self._batch(blocks))
        depth, first = max(draft.depth for draft in drafts), int(not learned.shifted)
        hidden = self._rows(hidden, [at * learned.block + first + k for at in range(len(drafts)) for k in range(depth)])
        logits, terms = head.logits(hidden), [None] * len(hidden)
        if head.confidence:
            terms = head.kernels.matmul(hidden, head.confidence.state).flatten().tolist()
        # The tokens between aren't known yet, so a penalty counts masks in their place.
        picks = [] if head.follows_tokens else self._pick(logits, drafts, [d.draw(masks * (depth - 1)) for d in drafts])
        for step in range(depth):
            rows = {at * depth + step: draft for at, draft in enumerate(drafts) if not draft.finished}
            if not rows:
                break
            active = list(rows.values())
            if head.follows_tokens:
                previous = upload(
                    torch.tensor([(d.tokens or d.draft_request.tokens)[-1] for d in active]), self._device
                )
                scores = head.after(previous, self._rows(logits, [*rows]), self._rows(hidden, [*rows]))
                now = self._pick(scores, active, [draft.draw([]) for draft in active])
            else:
                now = [picks[row] for row in rows]
            for (row, draft), pick in zip(rows.items(), now, strict=True):
                self._add(draft, pick, terms[row])
        return 1, len(drafts) * learned.block

    def _draft_chains(self, drafts: list[Draft]) -> tuple[int, int]:
        states = self._states(
            [(d.draft_request, range(len(d.draft_request.tokens) - 2, len(d.draft_request.tokens) - 1)) for d in drafts]
        )
        passes = rows = 0
        while True:
            newest = [
                (d.draft_request, len(d.draft_request.tokens) - 2 + passes, (d.tokens or d.draft_request.tokens)[-1:])
                for d in drafts
            ]
            hidden, states = self._draft(self._batch(newest), states)
            picks = self._pick(self._head.logits(hidden[: len(drafts)]), drafts, [draft.draw([]) for draft in drafts])
            for draft, pick in zip(drafts, picks, strict=True):
                draft.add(pick)
            passes, rows = passes + 1, rows + len(drafts)
            going = [at for at, draft in enumerate(drafts) if not draft.finished]
            if not worth_another_pass(
                [(drafts[at].survival, len(drafts[at].tokens), drafts[at].budget) for at in going]
            ):
                return passes, rows
            drafts, states = [drafts[at] for at in going], self._rows(states, going)
