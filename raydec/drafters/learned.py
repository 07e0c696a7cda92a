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

from raydec.core.buckets import BUCKETS
from raydec.core.plan import Segment, StateMove
from raydec.core.proposal import Ask, Drafted, Effort, worth_another_pass
from raydec.core.sampling import SamplingParams
from raydec.drafters.drafting import LONG_MATCH, Draft, Pick, Picker
from raydec.drafters.ngram import NgramDrafter, propose_copy
from raydec.models.batch import Batch, flatten
from raydec.models.capacity import PAGE_SIZE, Capacity, pages_for
from raydec.models.learned.head import Head
from raydec.models.learned.networks import BlockNetwork, ChainNetwork
from raydec.worker.graphs import Capture, Graphed
from raydec.worker.sampler import upload
from raydec.worker.states import read_states, slots_of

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
        picker: Picker,
        capacity: Capacity,
        window: int,
        capture: Capture | None,
    ) -> None:
        self._network, self._head, self._pick, self._window = network, head, picker, window
        self._chain, self._device = isinstance(network, ChainNetwork), network.kernels.device
        self._ring_pages, self._copier = capacity.ring_pages(window), NgramDrafter()
        self._rings: dict[str, _Ring] = {}  # least recently used first
        self._free = list(reversed(range(capacity.streams)))
        caches = [layer.mixer.new_cache(network.kernels, capacity, self._ring_pages) for layer in network.layers]
        passes: list[Any] = [partial(network.absorb, caches), partial(network.draft, caches)]
        if network.kernels.name.startswith("gpu"):
            passes = [Graphed(work, self._device, capture, capacity.streams, 1) for work in passes]
        self._absorb, self._draft = passes
        self.states = torch.empty(0)  # the store's rows, once they are attached

    def warm_up(self, width: int, max_length: int, streams: int) -> None:
        """Compiles, and on a GPU captures each size of pass, since a capture while serving would stall a step."""
        self.states, on_gpu = torch.zeros(PAGE_SIZE, width, device=self._device), self._device.type == "cuda"
        sizes = [(1, rows + 1 + self._chain) for rows in (BUCKETS if on_gpu else [1])]
        for count, length in sizes + [(count, 2) for count in range(2, streams + 1) if on_gpu]:
            tokens = random.Random(0).choices(range(64), k=min(length, max_length))
            ask = Ask("", tokens, 1, SamplingParams(seed=0), 0, 1, Effort(), pages=[0] * pages_for(length))
            self.propose([replace(ask, request_id=str(index)) for index in range(count)], 0.0)
            for index in range(count):
                self.release(str(index))

    @torch.inference_mode()
    def propose(self, asks: list[Ask], patience: float) -> Drafted:
        proposals, drafts, missing, context = [], list[Draft](), [], 0
        for ask in asks:
            copy = self._copier.copy(ask)
            wanted = copy.matched < LONG_MATCH and len(ask.tokens) > 1 and context < _CONTEXT_A_ROUND
            span = self._missing(ask)
            if wanted and ask.effort and len(span) <= ask.effort.max_backlog * _CONTEXT_A_ROW:
                drafts.append(Draft(ask, ask.effort, min(ask.depth, self._network.learned.most_drafts or ask.depth)))
                missing.append(span)
                context += len(span)
            elif copy.tokens:
                proposals.append(propose_copy(ask, copy))
        if not drafts:
            return Drafted(proposals)
        self._fill([draft.ask for draft in drafts], missing)
        passes, rows = self._draft_chains(drafts) if self._chain else self._draft_blocks(drafts)
        backlog = sum(max(len(span) - draft.depth - 1, 0) for draft, span in zip(drafts, missing, strict=True))
        proposals += [draft.proposal() for draft in drafts]
        return Drafted(proposals, passes, rows + context // _CONTEXT_A_ROW, backlog // _CONTEXT_A_ROW)

    def release(self, request_id: str) -> None:
        self._copier.release(request_id)
        if ring := self._rings.pop(request_id, None):
            self._free.append(ring.slot)

    def _missing(self, ask: Ask) -> range:
        """The positions of context that its first pass sees, and that its ring lacks."""
        first_row, ring = len(ask.tokens) - 1 - self._chain, self._rings.get(ask.request_id)
        return range(max(ring.filled if ring else 0, first_row + 1 - self._window), first_row)

    def _batch(self, rows: list[tuple[Ask, int, list[int]]]) -> Batch:
        """From each request's first position and tokens."""
        segments = [
            Segment(ask.request_id, tokens, start, [0], 0, StateMove(self._rings[ask.request_id].slot, 0, 0, False))
            for ask, start, tokens in rows
        ]
        return flatten(segments, self._ring_pages, False)

    def _states(self, spans: list[tuple[Ask, range]]) -> Tensor:
        return read_states(
            self.states, [slot for ask, span in spans for slot in slots_of(ask.pages, span)], self._device
        )

    def _fill(self, asks: list[Ask], missing: list[range]) -> None:
        known = [self._rings.pop(ask.request_id, None) for ask in asks]
        for ask, ring in zip(asks, known, strict=True):
            if ring is None:  # preempted requests may hold every slot
                ring = _Ring(self._free.pop() if self._free else self._rings.pop(next(iter(self._rings))).slot)
            self._rings[ask.request_id], ring.filled = ring, len(ask.tokens) - 1
        pending, most = [pair for pair in zip(asks, missing, strict=True) if pair[1]], BUCKETS[-1]
        while pending:
            taken, room = [], most
            while pending and room:
                ask, span = pending.pop()
                taken.append((ask, span[:room]))
                pending += [(ask, span[room:])] if span[room:] else []
                room -= len(taken[-1][1])
            rows = [(ask, span.start, ask.tokens[span.start + 1 : span.stop + 1]) for ask, span in taken]
            self._absorb(self._batch(rows), self._states(taken))

    def _add(self, draft: Draft, pick: Pick, from_state: float | None) -> None:
        if self._head.confidence and from_state is not None and not pick.raced:
            previous = (draft.tokens or draft.ask.tokens)[-1]
            pick = pick._replace(confidence=self._head.confidence.chance(from_state, previous, pick.confidence))
        draft.add(pick)

    def _rows(self, tensor: Tensor, rows: list[int]) -> Tensor:
        return tensor.index_select(0, upload(torch.tensor(rows), self._device))

    def _draft_blocks(self, drafts: list[Draft]) -> tuple[int, int]:
        learned, head, masks = self._network.learned, self._head, [self._network.learned.mask_token]
        blocks = [(d.ask, len(d.ask.tokens) - 1, d.ask.tokens[-1:] + masks * (learned.block - 1)) for d in drafts]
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
                previous = upload(torch.tensor([(d.tokens or d.ask.tokens)[-1] for d in active]), self._device)
                scores = head.after(previous, self._rows(logits, [*rows]), self._rows(hidden, [*rows]))
                now = self._pick(scores, active, [draft.draw([]) for draft in active])
            else:
                now = [picks[row] for row in rows]
            for (row, draft), pick in zip(rows.items(), now, strict=True):
                self._add(draft, pick, terms[row])
        return 1, len(drafts) * learned.block

    def _draft_chains(self, drafts: list[Draft]) -> tuple[int, int]:
        states = self._states([(d.ask, range(len(d.ask.tokens) - 2, len(d.ask.tokens) - 1)) for d in drafts])
        passes = rows = 0
        while True:
            newest = [(d.ask, len(d.ask.tokens) - 2 + passes, (d.tokens or d.ask.tokens)[-1:]) for d in drafts]
            hidden, states = self._draft(self._batch(newest), states)
            picks = self._pick(self._head.logits(hidden[: len(drafts)]), drafts, [draft.draw([]) for draft in drafts])
            for draft, pick in zip(drafts, picks, strict=True):
                draft.add(pick)
            passes, rows = passes + 1, rows + len(drafts)
            going = [at for at, draft in enumerate(drafts) if not draft.finished]
            if not worth_another_pass(
                [(drafts[at].survival, len(drafts[at].tokens), drafts[at].effort) for at in going]
            ):
                return passes, rows
            drafts, states = [drafts[at] for at in going], self._rows(states, going)
