"""The drafter for EAGLE-3 and MTP, which drafts autoregressively: one token per forward pass."""

from raydec.drafters.draft_sampler import PartialDraft, worth_extending
from raydec.drafters.learned import LearnedDrafter


class ChainDrafter(LearnedDrafter):
    """Starts from the target's latest hidden state, then feeds each pass the drafter's own state from the last."""

    # The target has no hidden state for the newest token yet. The first row pairs that token with the state before.
    _FIRST_ROW_FROM_END = 2

    def _draft(self, drafts: list[PartialDraft]) -> tuple[int, int]:
        first_rows = []
        for draft in drafts:
            position = self._first_row_position(draft.request)
            first_rows.append((draft.request, range(position, position + 1)))
        states = self._read_hidden_states(first_rows)

        passes = 0
        num_rows = 0
        while True:
            rows = [
                (draft.request, self._first_row_position(draft.request) + passes, [draft.last_token])
                for draft in drafts
            ]
            hidden, states = self._forward(self._build_batch(rows), states)
            logits = self._head.logits(hidden[: len(drafts)])  # a CUDA graph's output has padding rows
            next_tokens = self._sampler.sample(logits, drafts, [draft.sampling_input([]) for draft in drafts])
            for draft, sampled in zip(drafts, next_tokens, strict=True):
                draft.append(sampled)
            passes += 1
            num_rows += len(drafts)

            unfinished = [index for index, draft in enumerate(drafts) if not draft.finished]
            drafts = [drafts[index] for index in unfinished]
            if not worth_extending(drafts):
                return passes, num_rows
            states = self._select_rows(states, unfinished)
