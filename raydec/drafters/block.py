"""The drafter of the DFlash family (DFlash, DFlash2 and DSpark), which drafts a whole block in one forward pass."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from raydec.core.scheduling.step_plan import SamplerOutput, SamplingInput, StepPlan
from raydec.core.speculation.draft_command import DraftCommand, DraftRows
from raydec.drafters.draft_sampler import PartialDraft, SampledDraftToken, UnreadSamples
from raydec.drafters.learned import CONTEXT_TOKENS_PER_ROW, BlockAhead, LearnedDrafter
from raydec.models.learned.dflash import DFlashSpec
from raydec.worker.draft_runner import DraftOutput
from raydec.worker.executor import DraftsInFlight
from raydec.worker.hidden_states import slot_mapping_of
from raydec.worker.transfers import download, upload


class _Verifying(NamedTuple):
    """A request whose drafts the running step verifies."""

    draft: PartialDraft  # what this drafter proposed for it
    verified: list[int]  # the drafts that the step took, which may be fewer or from another source
    output_index: int  # among the step's sampler outputs
    first_sample: int  # its first row in the step's samples


def _can_draft_ahead(draft: PartialDraft) -> bool:
    """Penalties, bad words and `min_tokens` depend on which drafts are accepted, and the host applies them."""
    request = draft.request
    num_generated = len(request.tokens) - request.prompt_length
    return not request.sampling.needs_history and num_generated >= request.sampling.min_tokens


class BlockDrafter(LearnedDrafter):
    """Runs one pass over a block per request: its newest token, called the anchor, followed by mask tokens.

    In the target's process it also drafts ahead: the next block is queued behind the step that verifies this one, and
    the next `propose` finds it ready. The drafts are the same either way.
    """

    _FIRST_ROW_FROM_END = 1
    _learned: DFlashSpec

    @property
    def can_draft_ahead(self) -> bool:
        """The rejection verifier, and a head that looks at the previous token, need the host between samples."""
        return not (self._sampler.rejection or self._head.needs_previous_token)

    def _draft(self, drafts: list[PartialDraft]) -> tuple[int, int]:
        depth = max(draft.depth for draft in drafts)
        masks = [self._learned.mask_token] * (self._learned.block_size - 1)
        blocks = [
            self._rows(draft.request, self._first_row_position(draft.request), [draft.last_token, *masks])
            for draft in drafts
        ]
        output = self._run_pass(DraftCommand(kind="block", rows=blocks, depth=depth))
        if self._head.needs_previous_token:
            self._sample_in_turn(drafts, output, depth)
        else:
            samples = self._sampler.start(output.logits, drafts, self._sampling_inputs(drafts, depth))
            tensors = download([*samples.tensors.values(), *self._head.confidence_terms(output.hidden)])
            for draft, block in zip(drafts, self._read_blocks(samples, tensors, depth), strict=True):
                self._append_block(draft, block)
        return 1, len(drafts) * self._learned.block_size

    def _sampling_inputs(self, drafts: list[PartialDraft], depth: int) -> list[SamplingInput]:
        """The tokens before a position aren't known yet, so penalties count mask tokens in their place."""
        return [draft.sampling_input([self._learned.mask_token] * (depth - 1)) for draft in drafts]

    def _read_blocks(self, samples: UnreadSamples, tensors: list[Tensor], depth: int) -> list[list[SampledDraftToken]]:
        """Returns each request's tokens. `tensors` are the sampler's, and then any confidence terms, on the host."""
        tokens = self._sampler.read(samples, tensors[: len(samples.tensors)])
        if self._head.confidence:
            terms = tensors[-1].tolist()
            tokens = [token._replace(confidence_term=term) for token, term in zip(tokens, terms, strict=True)]
        return [tokens[start : start + depth] for start in range(0, len(tokens), depth)]

    def _append_block(self, draft: PartialDraft, block: list[SampledDraftToken]) -> None:
        confidence_head = self._head.confidence
        for sampled in block:
            if draft.finished:
                break
            if confidence_head and not sampled.confidence_from_noise:
                confidence = confidence_head.predict(sampled.confidence_term, draft.last_token, sampled.confidence)
                sampled = sampled._replace(confidence=confidence)
            draft.append(sampled)

    def _sample_in_turn(self, drafts: list[PartialDraft], output: DraftOutput, depth: int) -> None:
        """Samples a position at a time, as the head adjusts its logits for the token before."""
        terms = [term for tensor in self._head.confidence_terms(output.hidden) for term in tensor.tolist()]
        for position in range(depth):
            unfinished = [draft for draft in drafts if not draft.finished]
            if not unfinished:
                break
            rows = [index * depth + position for index, draft in enumerate(drafts) if not draft.finished]
            indices, previous = upload(torch.tensor([rows, [draft.last_token for draft in unfinished]]), self._device)
            logits = self._head.condition_on_previous(previous, output.logits[indices], output.hidden[indices])
            next_tokens = self._sampler.sample(logits, unfinished, self._sampling_inputs(unfinished, depth=1))
            for draft, row, sampled in zip(unfinished, rows, next_tokens, strict=True):
                self._append_block(draft, [sampled._replace(confidence_term=terms[row] if terms else 0.0)])

    def draft_ahead(self, plan: StepPlan, samples: Tensor) -> DraftsInFlight | None:
        """Queues the next blocks of the requests that the last `propose` drafted for.

        If one of them has to wait for the host, all do, since a second pass would cost more than the wait.
        """
        requests = self._take_verifying(plan)
        if not requests or not all(_can_draft_ahead(each.draft) for each in requests):
            return None
        num_context_tokens = self._store_verified_rows(requests)
        drafts = [each.draft for each in requests]
        depth = max(draft.depth for draft in drafts)
        rows = [self._rows(draft.request, len(draft.request.tokens), verified) for draft, verified, *_ in requests]
        source_rows = [each.first_sample for each in requests]
        command = DraftCommand(kind="block ahead", rows=rows, depth=depth, source_rows=source_rows)
        output = self._run_pass(command, samples)
        assert output.num_accepted is not None

        empty_drafts = [PartialDraft(draft.request, draft.budget, depth) for draft in drafts]
        sampling_inputs = self._sampling_inputs(empty_drafts, depth)
        max_accepted = max(len(each.verified) for each in requests)
        draft_samples = self._sampler.start_ahead(output.logits, sampling_inputs, output.num_accepted, max_accepted)
        return DraftsInFlight(
            tensors=[*draft_samples.tensors.values(), *self._head.confidence_terms(output.hidden)],
            on_download=partial(self._keep_blocks, requests, draft_samples, depth),
            num_rows=len(drafts) * self._learned.block_size + num_context_tokens // CONTEXT_TOKENS_PER_ROW,
        )

    def _take_verifying(self, plan: StepPlan) -> list[_Verifying]:
        """Returns the plan's requests that the last `propose` drafted for, and that may need another draft."""
        drafts = {draft.request.request_id: draft for draft in self._latest_drafts}
        self._latest_drafts = []
        requests = []
        first_sample = 0
        for index, segment in enumerate(plan.sampled_segments()):
            draft = drafts.get(segment.request_id)
            # A preemption since that `propose` has emptied the request's list of pages.
            if draft and draft.request.pages and segment.request_id in self._rings and draft.has_room_for_another:
                requests.append(_Verifying(draft, plan.sampling_inputs[index].drafts, index, first_sample))
            first_sample += segment.num_sampled
        # A predicted output or a grammar may give more drafts than a ring has room for.
        return requests if all(len(each.verified) <= self._runner.cache_config.max_depth for each in requests) else []

    def _store_verified_rows(self, requests: list[_Verifying]) -> int:
        """Stores every verified row as context, and returns their number. The block overwrites the rejected ones."""
        rows: list[DraftRows] = []
        slots: list[int] = []
        for draft, verified, *_ in requests:
            request = draft.request
            start = len(request.tokens) - 1
            rows.append(self._rows(request, start, [request.tokens[-1], *verified]))
            slots += slot_mapping_of(request.pages, range(start, start + len(verified) + 1))
        self._store_context(rows, slots)
        return len(slots)

    def _keep_blocks(
        self,
        requests: list[_Verifying],
        samples: UnreadSamples,
        depth: int,
        tensors: list[Tensor],
        outputs: list[SamplerOutput],
    ) -> None:
        for each, block in zip(requests, self._read_blocks(samples, tensors, depth), strict=True):
            if ring := self._rings.get(each.draft.request.request_id):  # it may have been cancelled meanwhile
                ring.context_end += len(outputs[each.output_index].tokens)
                ring.block_ahead = BlockAhead(ring.context_end + 1, partial(self._append_block, block=block))

    @torch.inference_mode()
    def warm_up_drafting_ahead(self) -> None:
        """On a GPU, this one pass captures the graphs for every number of requests."""
        self._run_pass(DraftCommand(kind="block ahead", rows=[DraftRows(0, 1, [])], source_rows=[0]))
