"""Records how a server's drafts fared, for `raydec simulate`. No text, token or request id is written.

A file has a line of JSON for each answer. A draft is judged against the finished answer, so the record says how
much of it was right even where the gate verified less.
"""

import json
import secrets
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from raydec.core.scheduling.sequence import Sequence
from raydec.core.speculation.gate import StepRecord
from raydec.core.speculation.proposal import COPIED, MODELLED, Proposal
from raydec.telemetry.logs import log

ROUNDS_VERSION = 1
MOST_BYTES = 32 << 20  # that a replica writes


class RecordedRound(NamedTuple):
    at: int  # tokens of the answer before it
    source: str
    from_prompt: bool
    right: int  # of its leading drafts
    confidences: list[float]


def _judged(proposal: Proposal, tokens: list[int], start: int) -> RecordedRound:
    hits = [ours == theirs for ours, theirs in zip(proposal.tokens, tokens[proposal.sequence_length :], strict=False)]
    confidences = [round(confidence, 3) for confidence in proposal.confidences[: len(hits)]]
    right = [*hits, False].index(False)
    source = MODELLED if proposal.source == MODELLED else COPIED  # a request's own drafts cost as little as copies
    return RecordedRound(proposal.sequence_length - start, source, proposal.from_prompt, right, confidences)


class RoundRecorder:
    """A folder that can't be written costs the record, never a stream."""

    def __init__(self, folder: str) -> None:
        self._path = Path(folder).expanduser() / f"rounds-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.jsonl"
        self._answers: dict[str, tuple[Sequence, int, list[Proposal]]] = {}  # with where its answer starts
        self._room = MOST_BYTES
        self._write("")

    def observe(self, step_record: StepRecord) -> None:
        for sequence in step_record.decoding if self._room else ():
            if not sequence.cancelled:  # one that was cancelled in flight has ended already
                start = len(sequence.request.prompt) + len(sequence.request.output)
                self._answers.setdefault(sequence.id, (sequence, start, []))
        for proposal in step_record.draft_result.proposals:
            if answer := self._answers.get(proposal.request_id):
                answer[2].append(replace(proposal, probabilities=None))  # they are a vocabulary wide

    def end(self, request_id: str) -> None:
        if (answer := self._answers.pop(request_id, None)) and self._room:
            sequence, start, proposals = answer
            rounds = [each for p in proposals if (each := _judged(p, sequence.tokens, start)).confidences]
            line = {"version": ROUNDS_VERSION, "tokens": len(sequence.tokens) - start, "rounds": rounds}
            self._write(json.dumps(line, separators=(",", ":")) + "\n")

    def _write(self, text: str) -> None:
        try:
            if len(text) > self._room:
                raise OSError(0, f"the record has reached its limit of {MOST_BYTES >> 20} MiB")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                self._room -= file.write(text)
        except OSError as error:
            self._room = 0
            log("recording_stopped", "warning", path=str(self._path), cause=error.strerror)
