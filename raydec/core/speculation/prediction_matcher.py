"""Follows an answer through the text that its client expected, and finds the place again after an edit."""

import math
from bisect import bisect_left
from collections import defaultdict
from functools import cached_property, lru_cache

_GRAMS = (3, 1)
_BEHIND, _AHEAD = 1, 4  # occurrences tried, around the last sure place
_LONGEST_MATCH = 32
CONFIDENT_MATCH_TOKENS = 4  # tokens in a row; fewer may agree by chance
# What a place pays for each doubling of its distance, in matched tokens. Edits mostly go forwards.
_AHEAD_PRICE, _BEHIND_PRICE = 0.25, 0.6


@lru_cache(4)  # a call's choices share one
def _index(prediction: tuple[int, ...]) -> dict[tuple[int, ...], list[int]]:
    """The places just after each n-gram."""
    ends = defaultdict(list)
    for size in _GRAMS:
        for end, gram in enumerate(zip(*(prediction[at:] for at in range(size)), strict=False), size):
            ends[gram].append(end)
    return dict(ends)


class PredictionMatcher:
    def __init__(self, prediction: list[int]) -> None:
        self._prediction, self._answer = prediction, list[int]()
        self._place = self._sure_place = 0  # of the token expected next
        self._used: set[int] = set()
        self.match_length = 0  # how many of the answer's last tokens lie just before that place

    @property
    def num_tokens(self) -> int:
        return len(self._answer)

    @property
    def accepted(self) -> int:
        """Tokens of the prediction that are in the answer, in a run that is long or that began it."""
        return len(self._used)

    def expected(self, depth: int) -> list[int]:
        return self._prediction[self._place : self._place + depth] if self.match_length else []

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            self._answer.append(token)
            if (self.match_length or self.num_tokens == 1) and self._prediction[self._place : self._place + 1] == [
                token
            ]:
                self._place, self.match_length = self._place + 1, self.match_length + 1
            else:
                self._place, self.match_length = self._search()
            if (
                self.match_length >= CONFIDENT_MATCH_TOKENS
                or self.match_length == self.num_tokens
                or (self.match_length and self._place == len(self._prediction))
            ):
                self._sure_place = self._place
                self._used.update(range(self._place - min(self.match_length, _LONGEST_MATCH), self._place))

    @cached_property
    def _ends(self) -> dict[tuple[int, ...], list[int]]:
        return _index(tuple(self._prediction))

    def _search(self) -> tuple[int, int]:
        best, found = -math.inf, (self._sure_place, 0)
        for size in _GRAMS:
            ends = self._ends.get(tuple(self._answer[-size:]), [])
            near = bisect_left(ends, self._sure_place + 1)
            for end in ends[max(near - _BEHIND, 0) : near + _AHEAD]:
                matched, distance = self._matched(end), end - self._sure_place
                score = matched - (_AHEAD_PRICE if distance > 0 else _BEHIND_PRICE) * math.log2(2 + abs(distance))
                if score > best:
                    best, found = score, (end, matched)
        return found

    def _matched(self, end: int) -> int:
        count, most = 0, min(end, self.num_tokens, _LONGEST_MATCH)
        while count < most and self._prediction[end - 1 - count] == self._answer[-1 - count]:
            count += 1
        return count
