"""What a drafter learns from: one request's tokens, with the target's hidden states for them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from raydec.drafters.ngram import LONG_MATCH_TOKENS
from raydec.drafters.suffix_index import NgramDraft, SuffixIndex
from raydec.engine.capture import CapturedRequest


class Example(NamedTuple):
    """A prompt with the target's answer and hidden states. The field names are the tensor names in its file."""

    tokens: Tensor  # [L] the prompt, then the answer
    states: Tensor  # [L - 1, taps + 1, H] the drafter's taps, then the final hidden state
    anchors: Tensor  # the positions from which a server would run the drafter

    @classmethod
    def from_capture(cls, captured: CapturedRequest) -> "Example":
        drafts = ngram_drafts(captured.tokens, captured.prompt_length, depth=1)
        anchors = [position for position, draft in drafts if draft.match_length < LONG_MATCH_TOKENS]
        return cls(torch.tensor(captured.tokens), captured.states, torch.tensor(anchors, dtype=torch.int64))

    @property
    def tap_states(self) -> Tensor:
        """[L - 1, taps, H], the drafter's input."""
        return self.states[:, :-1]

    @property
    def final_states(self) -> Tensor:
        """[L - 1, H], from which the target's LM head gives its distribution over each next token."""
        return self.states[:, -1]

    def token_counts(self, vocab_size: int) -> Tensor:
        """How often each token occurs in the answer. It must have an anchor."""
        return self.tokens[self.anchors[0] :].bincount(minlength=vocab_size)

    def to(self, device: torch.device) -> "Example":
        return Example(*(tensor.to(device) for tensor in self))


def ngram_drafts(tokens: list[int], prompt_length: int, depth: int) -> Iterator[tuple[int, NgramDraft]]:
    """Yields each position of the answer that a token follows, with the n-gram draft from there."""
    index = SuffixIndex()
    prefix = tokens[:prompt_length]
    for position in range(prompt_length, len(tokens) - 1):
        prefix.append(tokens[position])
        index.extend(prefix)
        yield position, index.lookup(prefix, depth)
