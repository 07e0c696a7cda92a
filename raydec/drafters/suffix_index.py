"""Finds where a sequence's latest tokens occurred before, and what followed them."""

from typing import NamedTuple

_GRAMS = (4, 2, 1)  # looked up longest first
_CANDIDATES = 6  # occurrences kept for each: the first, and the latest
_LONGEST_MATCH = 64
_PLACE_MATCH = 4  # a match this long is a place worth returning to after an edit
_LONGEST_EDIT = 10
_RETURN_CREDIT = 2.0  # what being near that place counts for, in matched tokens


class Copy(NamedTuple):
    tokens: list[int]
    confidences: list[float]
    matched: int  # tokens of context that agree with the place copied from
    source: int  # that place


def _strength(matched: float) -> float:
    """Rough odds that a match goes on. The gate calibrates the result."""
    return float(matched**1.3 / 4)


class SuffixIndex:
    def __init__(self) -> None:
        self._ends: dict[int, list[int]] = {}  # an n-gram's hash to the positions just after it
        self._indexed = 0
        self._place: tuple[int, int] | None = None  # where the last long copy had reached: in its source, and here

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
        if self._place:
            source, here = self._place
            while here < len(tokens) and tokens[source] == tokens[here]:
                source, here = source + 1, here + 1
            self._place = (source, here) if len(tokens) - here <= _LONGEST_EDIT else None

    def copy(self, tokens: list[int], depth: int) -> Copy:
        """Continues `tokens`, which are the indexed ones and perhaps some drafts, from their best match."""
        matches, length = self._matches(tokens), len(tokens)
        if not matches:
            return Copy([], [], 0, 0)
        copy = Copy([], [], self._matched(tokens, matches[0][1]), matches[0][1])
        if copy.matched >= _PLACE_MATCH and length == self._indexed:
            self._place = copy.source, length
        for step in range(depth):
            # A copy that reaches the end goes on into itself, as a repeating pattern does.
            votes = [tokens[at] if (at := end + step) < length else copy.tokens[at - length] for _, end in matches]
            strengths = [_strength(score + step) for score, _ in matches]
            dissent = sum(strength for strength, vote in zip(strengths, votes, strict=True) if vote != votes[0])
            support = strengths[0] + 0.5 * (sum(strengths[1:]) - dissent)
            copy.tokens.append(votes[0])
            copy.confidences.append(support / (support + dissent + 1))
            matches = [match for match, vote in zip(matches, votes, strict=True) if vote == votes[0]]
        return copy

    def _matches(self, tokens: list[int]) -> list[tuple[float, int]]:
        """Places to copy from, best first, each with its score in matched tokens."""
        ends = next((found for size in _GRAMS if (found := self._ends.get(hash(tuple(tokens[-size:]))))), [])
        scores: dict[int, float] = {end: self._matched(tokens, end) for end in ends}
        if self._place and self._place[1] < len(tokens):
            source, here = self._place
            for end in range(source + 1, min(source + _LONGEST_EDIT + 1, self._indexed)):
                if tokens[end - 1] == tokens[-1]:
                    scores[end] = self._matched(tokens, end) + _RETURN_CREDIT
            if len(tokens) == here + 1:  # one token may have replaced another
                scores.setdefault(source + 1, _RETURN_CREDIT / 2)
        return sorted(((score, end) for end, score in scores.items() if score), reverse=True)  # hashes can collide

    @staticmethod
    def _matched(tokens: list[int], end: int) -> int:
        count, most = 0, min(end, _LONGEST_MATCH)
        while count < most and tokens[end - 1 - count] == tokens[-1 - count]:
            count += 1
        return count
