"""Finds where a sequence's latest tokens occurred before, and what followed them."""

from typing import NamedTuple

_GRAMS = (4, 2, 1)  # looked up longest first
_CANDIDATES = 6  # occurrences kept for each: the first, and the latest
_LONGEST_MATCH = 64


class Copy(NamedTuple):
    tokens: list[int]
    confidences: list[float]
    matched: int  # tokens of context that agree with the place copied from


def _strength(matched: int) -> float:
    """Rough odds that a match goes on. The gate calibrates the result."""
    return matched**1.3 / 4


class SuffixIndex:
    def __init__(self) -> None:
        self._ends: dict[int, list[int]] = {}  # an n-gram's hash to the positions just after it
        self._indexed = 0

    def extend(self, tokens: list[int]) -> None:
        """Indexes what is new in `tokens`, which only ever grows."""
        for end in range(max(self._indexed, 1), len(tokens)):
            for size in _GRAMS:
                if size <= end:
                    ends = self._ends.setdefault(hash(tuple(tokens[end - size : end])), [])
                    ends.append(end)
                    if len(ends) > _CANDIDATES:
                        del ends[1]
        self._indexed = len(tokens)

    def copy(self, tokens: list[int], depth: int) -> Copy:
        """Continues `tokens`, which are the indexed ones and perhaps some drafts, from their longest match."""
        ends = next((found for size in _GRAMS if (found := self._ends.get(hash(tuple(tokens[-size:]))))), [])
        matches = sorted(((self._matched(tokens, end), end) for end in ends), reverse=True)
        matches = [match for match in matches if match[0]]  # hashes can collide
        copy, length = Copy([], [], matches[0][0] if matches else 0), len(tokens)
        for step in range(depth if matches else 0):
            # A copy that reaches the end goes on into itself, as a repeating pattern does.
            votes = [tokens[at] if (at := end + step) < length else copy.tokens[at - length] for _, end in matches]
            strengths = [_strength(matched + step) for matched, _ in matches]
            dissent = sum(strength for strength, vote in zip(strengths, votes, strict=True) if vote != votes[0])
            support = strengths[0] + 0.5 * (sum(strengths[1:]) - dissent)
            copy.tokens.append(votes[0])
            copy.confidences.append(support / (support + dissent + 1))
            matches = [match for match, vote in zip(matches, votes, strict=True) if vote == votes[0]]
        return copy

    @staticmethod
    def _matched(tokens: list[int], end: int) -> int:
        count, most = 0, min(end, _LONGEST_MATCH)
        while count < most and tokens[end - 1 - count] == tokens[-1 - count]:
            count += 1
        return count
