"""Records how well a server's drafts matched its output (`--record-rounds`), for `raydec simulate` to replay.

A round is one draft for one request. Each replica writes a file with one line of JSON per request, which holds no text,
token ids or request id. A draft is compared with the request's finished output, so the record says how many of its
tokens were correct even if the gate verified fewer.
"""

import json
import secrets
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from raydec.core.scheduling.sequence import Sequence
from raydec.core.scheduling.step_plan import StepRecord
from raydec.core.speculation.proposal import COPIED, MODELLED, Proposal
from raydec.telemetry.logs import log

ROUNDS_VERSION = 1
MAX_FILE_BYTES = 32 << 20  # a replica stops recording when its file would grow past this


class RecordedRound(NamedTuple):
    """One draft. It is stored as a JSON array, so the order of these fields is part of the file format."""

    position: int  # how many output tokens came before the draft
    source: str  # MODELLED or COPIED
    from_prompt: bool  # whether it was copied from the prompt, and not from the output
    num_correct: int  # how many of its leading tokens match the output
    confidences: list[float]  # the drafter's, for each draft token that lies within the output


@dataclass
class _RequestRecord:
    """The drafts of a running request, which are kept until its output is known."""

    sequence: Sequence
    output_start: int  # the index in the sequence of the first token that this replica generated
    proposals: list[Proposal] = field(default_factory=list)

    def compare_with_output(self, proposal: Proposal) -> RecordedRound:
        actual_tokens = self.sequence.tokens[proposal.sequence_length :]
        matches = [drafted == actual for drafted, actual in zip(proposal.tokens, actual_tokens, strict=False)]
        return RecordedRound(
            position=proposal.sequence_length - self.output_start,
            # Drafts from a predicted output or a grammar count as n-gram copies, since they cost as little.
            source=MODELLED if proposal.source == MODELLED else COPIED,
            from_prompt=proposal.from_prompt,
            num_correct=len(matches) if all(matches) else matches.index(False),
            confidences=[round(confidence, 3) for confidence in proposal.confidences[: len(matches)]],
        )


class RoundRecorder:
    """Writes one replica's file. If a write fails it logs a warning and stops recording, and no request is affected."""

    def __init__(self, folder: str) -> None:
        name = f"rounds-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.jsonl"
        self._path = Path(folder).expanduser() / name
        self._records: dict[str, _RequestRecord] = {}  # by request id
        self._remaining_bytes = MAX_FILE_BYTES  # zero once recording has stopped
        self._write("")  # so that a folder that can't be written is reported at start-up

    def observe(self, step_record: StepRecord) -> None:
        """Keeps the drafts that were proposed in one step."""
        if self._remaining_bytes:
            for sequence in step_record.decoding:
                # `end` has already been called for a sequence that was cancelled while the step was in flight.
                if not sequence.cancelled and sequence.id not in self._records:
                    output_start = len(sequence.request.prompt) + len(sequence.request.output)
                    self._records[sequence.id] = _RequestRecord(sequence, output_start)
        for proposal in step_record.draft_result.proposals:
            record = self._records.get(proposal.request_id)
            if record:
                record.proposals.append(replace(proposal, probabilities=None))  # they are as large as the vocabulary

    def end(self, request_id: str) -> None:
        """Writes the line of a request that has finished or been cancelled."""
        record = self._records.pop(request_id, None)
        if not record or not self._remaining_bytes:
            return
        rounds = [record.compare_with_output(proposal) for proposal in record.proposals]
        line = {
            "version": ROUNDS_VERSION,
            "tokens": len(record.sequence.tokens) - record.output_start,
            "rounds": [each for each in rounds if each.confidences],  # leaves out drafts past the output's end
        }
        self._write(json.dumps(line, separators=(",", ":")) + "\n")

    def _write(self, text: str) -> None:
        if len(text) > self._remaining_bytes:
            self._stop(f"the record has reached its limit of {MAX_FILE_BYTES >> 20} MiB")
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                self._remaining_bytes -= file.write(text)
        except OSError as error:
            self._stop(error.strerror)

    def _stop(self, cause: str | None) -> None:
        self._remaining_bytes = 0
        log("recording_stopped", "warning", path=str(self._path), cause=cause)
