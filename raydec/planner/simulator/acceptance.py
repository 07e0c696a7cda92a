"""What a drafter would offer at each place in an answer, and how much of that is right.

Both depend only on the request and the place, so every gating policy meets the same luck.
"""

import json
import random
import re
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from raydec.core.errors import SetupError
from raydec.core.request import MAX_DEPTH
from raydec.core.speculation.proposal import COPIED, MODELLED
from raydec.telemetry.rounds import ROUNDS_VERSION, RecordedRound
from raydec.text.files import read_text

_MOST_TOKENS = 2_000_000  # of recorded answers; later ones are left unread


class Offer(NamedTuple):
    source: str
    from_prompt: bool
    right: int
    confidences: list[float]


Offers = Callable[[int], Offer | None]  # takes how many tokens the answer has so far


class Acceptance(Protocol):
    @property
    def label(self) -> str: ...

    def offers(self, request: int, tokens: int) -> Offers: ...


@dataclass(frozen=True)
class Uniform:
    """Each request has a chance from this range for all of its drafts, which the drafter gives as its confidence."""

    low: float
    high: float
    source: str = MODELLED

    @classmethod
    def parse(cls, text: str, source: str) -> "Uniform":
        match = re.fullmatch(r"\s*(\d*\.?\d+)\s*(?:-\s*(\d*\.?\d+)\s*)?", text)
        if not match or not 0 <= (low := float(match[1])) <= (high := float(match[2] or match[1])) <= 1:
            raise SetupError(f"--acceptance must be a chance from 0 to 1, or a range such as 0.5-0.9, not {text!r:.40}")
        return cls(low, high, source)

    @property
    def label(self) -> str:
        return f"{self.low:g}" if self.low == self.high else f"{self.low:g} to {self.high:g} by request"

    def offers(self, request: int, tokens: int) -> Offers:
        dice = random.Random(request)
        chance = dice.uniform(self.low, self.high)
        hits, confidences = bytes([dice.random() < chance for _ in range(tokens)]) + b"\0", [chance] * MAX_DEPTH
        return lambda at: Offer(self.source, False, hits.index(0, at) - at, confidences)


class Recording:
    """Recorded answers end to end. A request starts at any one of them, and runs on into the next."""

    def __init__(self) -> None:
        self.rounds: list[RecordedRound] = []
        self.tokens = 0
        self._starts: list[int] = []  # of the answers
        self._places: list[int] = []  # of the rounds

    def add(self, tokens: int, rounds: list[RecordedRound]) -> None:
        self._starts.append(self.tokens)
        self._places += [self.tokens + each.at for each in rounds]
        self.rounds += rounds
        self.tokens += tokens

    @property
    def label(self) -> str:
        return f"from {len(self.rounds):,} recorded rounds"

    @property
    def modelled(self) -> bool:
        return any(each.source == MODELLED for each in self.rounds)

    def offers(self, request: int, tokens: int) -> Offers:
        start = random.Random(request).choice(self._starts)

        def offer(at: int) -> Offer | None:
            """A policy that verifies less than the recorded one did lands inside a draft, and gets the rest of it."""
            place = (start + at) % self.tokens
            latest = self.rounds[index := bisect(self._places, place) - 1]
            used = place - self._places[index]
            if index < 0 or used > latest.right or used >= len(latest.confidences):
                return None
            return Offer(latest.source, latest.from_prompt, latest.right - used, latest.confidences[used:])

        return offer


def _answer(line: str) -> tuple[int, list[RecordedRound]]:
    record: Any = json.loads(line)
    if record["version"] != ROUNDS_VERSION:
        raise SetupError(f"it has version {record['version']!r:.20}, and this raydec reads version {ROUNDS_VERSION}")
    tokens, rounds = record["tokens"], [RecordedRound(*each) for each in record["rounds"]]
    sound = all(
        type(each.at) is type(each.right) is int
        and each.source in (COPIED, MODELLED)
        and type(each.from_prompt) is bool
        and 0 <= each.at < tokens
        and 0 <= each.right <= len(each.confidences)
        and all(-1 <= confidence <= 1 for confidence in each.confidences)
        for each in rounds
    )
    if not (sound and type(tokens) is int and tokens > 0):
        raise ValueError
    return tokens, sorted(rounds)


def read_recording(path: Path) -> Recording:
    """A file that `record_rounds` wrote, or their folder."""
    recording, path = Recording(), path.expanduser()
    for file in sorted(path.glob("rounds-*.jsonl")) if path.is_dir() else [path]:
        lines = read_text(file).replace("\ufeff", "").split("\n") if recording.tokens < _MOST_TOKENS else []
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    recording.add(*_answer(line))
            except (SetupError, ValueError, TypeError, KeyError, RecursionError) as error:
                if 1 < number == len(lines) and isinstance(error, json.JSONDecodeError):
                    break  # a replica was stopped as it wrote, or is writing now
                cause = error if isinstance(error, SetupError) else "it is not an answer that record_rounds wrote"
                raise SetupError(f"{file}, line {number}: {cause}") from None
    if not recording.rounds:
        raise SetupError(f"{path} has no recorded drafts; serve with --record-rounds FOLDER and a drafter first")
    return recording
