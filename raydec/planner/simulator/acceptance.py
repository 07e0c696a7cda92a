"""Acceptance models: what a simulated drafter proposes at each position of an output, and how much of it is correct.

A draft depends only on the request and the position, so every speculation policy is compared on the same drafts.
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

_MAX_RECORDED_TOKENS = 2_000_000  # once this many output tokens have been read, further files are skipped
_PROBABILITY_OR_RANGE = re.compile(r"\s*(\d*\.?\d+)\s*(?:-\s*(\d*\.?\d+)\s*)?")


class AvailableDraft(NamedTuple):
    """The longest draft that the drafter could propose at one position."""

    source: str
    from_prompt: bool
    num_correct: int  # leading tokens that the target would accept
    confidences: list[float]  # one per draft token


# Maps the number of output tokens that a request has so far to the draft available there, if any.
DraftLookup = Callable[[int], AvailableDraft | None]


class AcceptanceModel(Protocol):
    """Decides which draft tokens are correct in a simulation."""

    @property
    def label(self) -> str:
        """Describes the acceptance, for reports."""

    def drafts_for(self, request_index: int, output_tokens: int) -> DraftLookup:
        """Returns the drafts of one request. The index seeds them, so every run gets the same."""


@dataclass(frozen=True)
class UniformAcceptance:
    """Gives each request one acceptance probability, drawn uniformly from a range.

    The drafter is perfectly calibrated: it reports that probability as its confidence.
    """

    low: float
    high: float
    source: str = MODELLED

    @classmethod
    def parse(cls, text: str, source: str) -> "UniformAcceptance":
        """Parses one probability, such as "0.8", or a range, such as "0.5-0.9"."""
        if match := _PROBABILITY_OR_RANGE.fullmatch(text):
            low = float(match[1])
            high = float(match[2] or match[1])
            if 0 <= low <= high <= 1:
                return cls(low, high, source)
        raise SetupError(f"--acceptance must be a probability from 0 to 1, or a range like 0.5-0.9, not {text!r:.40}")

    @property
    def label(self) -> str:
        return f"{self.low:g}" if self.low == self.high else f"{self.low:g} to {self.high:g} by request"

    def drafts_for(self, request_index: int, output_tokens: int) -> DraftLookup:
        rng = random.Random(request_index)
        probability = rng.uniform(self.low, self.high)
        # One byte per position, 1 where the drafter is correct. The final 0 ends the last run of correct tokens.
        is_correct = bytes([rng.random() < probability for _ in range(output_tokens)]) + b"\0"
        confidences = [probability] * MAX_DEPTH

        def draft_at(position: int) -> AvailableDraft:
            num_correct = is_correct.index(0, position) - position
            return AvailableDraft(self.source, from_prompt=False, num_correct=num_correct, confidences=confidences)

        return draft_at


class RecordedAcceptance:
    """Replays the drafts that a server recorded with `--record-rounds`.

    The recorded outputs are joined into one loop of tokens. A simulated request begins at the start of a random
    output, and continues into the next if it is longer.
    """

    def __init__(self) -> None:
        self.rounds: list[RecordedRound] = []
        self.num_tokens = 0
        self._output_starts: list[int] = []  # where each output begins in the loop
        self._round_starts: list[int] = []  # where each of `rounds` begins in the loop

    def add_output(self, num_tokens: int, rounds: list[RecordedRound]) -> None:
        self._output_starts.append(self.num_tokens)
        self._round_starts += [self.num_tokens + recorded.position for recorded in rounds]
        self.rounds += rounds
        self.num_tokens += num_tokens

    @property
    def label(self) -> str:
        return f"from {len(self.rounds):,} recorded rounds"

    @property
    def has_model_drafts(self) -> bool:
        """Whether any draft came from a model, rather than from n-gram copying."""
        return any(recorded.source == MODELLED for recorded in self.rounds)

    def drafts_for(self, request_index: int, output_tokens: int) -> DraftLookup:
        start = random.Random(request_index).choice(self._output_starts)

        def draft_at(position: int) -> AvailableDraft | None:
            loop_position = (start + position) % self.num_tokens
            index = bisect(self._round_starts, loop_position) - 1
            if index < 0:
                return None
            # A policy that verifies less than the recorded server did lands inside a draft, and gets the rest of it.
            recorded = self.rounds[index]
            num_used = loop_position - self._round_starts[index]
            if num_used > recorded.num_correct or num_used >= len(recorded.confidences):
                return None
            return AvailableDraft(
                source=recorded.source,
                from_prompt=recorded.from_prompt,
                num_correct=recorded.num_correct - num_used,
                confidences=recorded.confidences[num_used:],
            )

        return draft_at


def _is_valid_round(recorded: RecordedRound, num_tokens: int) -> bool:
    return (
        type(recorded.position) is int
        and type(recorded.num_correct) is int
        and recorded.source in (COPIED, MODELLED)
        and type(recorded.from_prompt) is bool
        and 0 <= recorded.position < num_tokens
        and 0 <= recorded.num_correct <= len(recorded.confidences)
        and all(-1 <= confidence <= 1 for confidence in recorded.confidences)
    )


def _parse_output(line: str) -> tuple[int, list[RecordedRound]]:
    """Parses one line of a recording into an output's length and its rounds, in order."""
    record: Any = json.loads(line)
    if record["version"] != ROUNDS_VERSION:
        raise SetupError(f"it has version {record['version']!r:.20}, and this raydec reads version {ROUNDS_VERSION}")
    num_tokens = record["tokens"]
    rounds = [RecordedRound(*fields) for fields in record["rounds"]]
    if type(num_tokens) is not int or num_tokens <= 0:
        raise ValueError
    if not all(_is_valid_round(recorded, num_tokens) for recorded in rounds):
        raise ValueError
    return num_tokens, sorted(rounds)


def _read_file(file: Path, recording: RecordedAcceptance) -> None:
    lines = read_text(file).replace("\ufeff", "").split("\n")  # joined files can have a byte order mark on any line
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            recording.add_output(*_parse_output(line))
        except SetupError as error:
            raise SetupError(f"{file}, line {line_number}: {error}") from None
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError) and 1 < line_number == len(lines):
                return  # the last line is incomplete: a replica is still writing it, or was stopped as it wrote
            raise SetupError(f"{file}, line {line_number}: it is not a line that --record-rounds wrote") from None


def read_recording(path: Path) -> RecordedAcceptance:
    """Reads a file that `--record-rounds` wrote, or a folder of them."""
    path = path.expanduser()
    files = sorted(path.glob("rounds-*.jsonl")) if path.is_dir() else [path]
    recording = RecordedAcceptance()
    for file in files:
        if recording.num_tokens < _MAX_RECORDED_TOKENS:
            _read_file(file, recording)
    if not recording.rounds:
        raise SetupError(f"{path} has no recorded drafts; serve with --record-rounds FOLDER and a drafter first")
    return recording
