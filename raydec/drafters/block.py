"""The drafter of the DFlash family (DFlash, DFlash2 and DSpark), which drafts a whole block in one forward pass."""

import torch
from torch import Tensor

from raydec.drafters.draft_sampler import PartialDraft, SampledDraftToken
from raydec.drafters.learned import LearnedDrafter
from raydec.models.learned.dflash import DFlashSpec
from raydec.worker.sampler import upload


class BlockDrafter(LearnedDrafter):
    """Runs one pass over a block per request: its newest token, called the anchor, followed by mask tokens."""

    _FIRST_ROW_FROM_END = 1
    _learned: DFlashSpec

    def _draft(self, drafts: list[PartialDraft]) -> tuple[int, int]:
        head = self._head
        depth = max(draft.depth for draft in drafts)
        hidden = self._run_blocks(drafts, depth)
        logits = head.logits(hidden)
        hidden_terms = head.confidence_terms(hidden)

        # Where the head doesn't look at the previous token, every position is sampled at once.
        # The tokens before a position aren't known yet, so penalties count mask tokens in their place.
        sampled_rows: list[SampledDraftToken] = []
        if not head.needs_previous_token:
            masks = [self._learned.mask_token] * (depth - 1)
            sampled_rows = self._sampler.sample(logits, drafts, [draft.sampling_input(masks) for draft in drafts])

        for position in range(depth):
            unfinished = [draft for draft in drafts if not draft.finished]
            if not unfinished:
                break
            rows = [index * depth + position for index, draft in enumerate(drafts) if not draft.finished]
            if head.needs_previous_token:
                next_tokens = self._sample_next_tokens(unfinished, rows, logits, hidden)
            else:
                next_tokens = [sampled_rows[row] for row in rows]
            for draft, row, sampled in zip(unfinished, rows, next_tokens, strict=True):
                if head.confidence and not sampled.confidence_from_noise:
                    confidence = head.confidence.predict(hidden_terms[row], draft.last_token, sampled.confidence)
                    sampled = sampled._replace(confidence=confidence)
                draft.append(sampled)
        return 1, len(drafts) * self._learned.block_size

    def _run_blocks(self, drafts: list[PartialDraft], depth: int) -> Tensor:
        """Returns the final hidden states for the first `depth` positions of each draft, as [drafts * depth, H]."""
        block_size = self._learned.block_size
        masks = [self._learned.mask_token] * (block_size - 1)
        blocks = [
            (draft.request, self._first_row_position(draft.request), [draft.last_token, *masks]) for draft in drafts
        ]
        hidden = self._forward(self._build_batch(blocks))
        first = self._learned.first_draft_row
        rows = [index * block_size + first + position for index in range(len(drafts)) for position in range(depth)]
        return self._select_rows(hidden, rows)

    def _sample_next_tokens(
        self, drafts: list[PartialDraft], rows: list[int], logits: Tensor, hidden: Tensor
    ) -> list[SampledDraftToken]:
        """Samples one token per draft from its row of `logits`, as the head adjusts it for the previous token."""
        previous_tokens = upload(torch.tensor([draft.last_token for draft in drafts]), self._device)
        adjusted = self._head.condition_on_previous(
            previous_tokens, self._select_rows(logits, rows), self._select_rows(hidden, rows)
        )
        return self._sampler.sample(adjusted, drafts, [draft.sampling_input([]) for draft in drafts])
