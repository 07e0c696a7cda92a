"""Notices a drafter that doesn't suit its target. Such a drafter still gives the right text, only slowly."""

from collections.abc import Callable, Mapping

from raydec.core.speculation.gate import StepRecord
from raydec.core.speculation.proposal import MODELLED

_LEAST_TRIALS, _MEMORY = 200, 1000
_FAR_BELOW, _RECOVERED = 0.5, 0.6  # of the record


class DrafterHealth:
    """`records` are the first-draft acceptances that training noted. `warn` takes a name and what is wrong."""

    def __init__(self, records: Mapping[str, float], warn: Callable[[str, str], None]) -> None:
        self._records, self._warn = records, warn
        self.acceptance: dict[str, float] = {}  # of a model's first greedy draft, lately
        self._trials: dict[str, int] = {}
        self._foreign: set[str] = set()
        self._lagging: set[str] = set()

    def is_suspect(self, name: str) -> bool:
        return name in self._foreign or name in self._lagging

    def note_foreign(self, name: str) -> None:
        self._foreign.add(name)
        self._warn(name, "it was trained for other weights than this target's, so it may gain little")

    def observe(self, step_record: StepRecord) -> None:
        firsts = {
            p.request_id: p.tokens[0] for p in step_record.draft_result.proposals if p.source == MODELLED and p.tokens
        }
        if not firsts:
            return
        requests = {sequence.id: sequence.request for sequence in step_record.decoding}
        for segment, outcome in zip(
            (s for s in step_record.plan.segments if s.num_sampled), step_record.result.sampler_outputs, strict=True
        ):
            if segment.request_id in firsts and (request := requests[segment.request_id]).sampling.greedy:
                self._count(request.drafter, firsts[segment.request_id] == outcome.tokens[0])

    def _count(self, name: str, hit: bool) -> None:
        trials = self._trials[name] = min(self._trials.get(name, 0) + 1, _MEMORY)
        rate = self.acceptance[name] = (before := self.acceptance.get(name, 0.0)) + (hit - before) / trials
        record = self._records.get(name, 0.0)
        if rate >= _RECOVERED * record:
            self._lagging.discard(name)
        elif trials >= _LEAST_TRIALS and rate < _FAR_BELOW * record and name not in self._lagging:
            self._lagging.add(name)
            self._warn(name, f"{rate:.0%} of its first drafts are accepted, against {record:.0%} when it was trained")
