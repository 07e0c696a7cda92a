"""Warns about a drafter that does not suit its target. The output is still right, so nothing else would show it."""

from collections.abc import Callable, Mapping

from raydec.core.scheduling.step_plan import StepRecord
from raydec.core.speculation.proposal import MODELLED

_MIN_TRIALS = 200  # drafts to observe before warning
_MAX_TRIALS = 1000  # the acceptance rate is a moving average over about this many drafts
_WARN_BELOW_FRACTION = 0.5  # of the acceptance rate measured in training
_RECOVERED_FRACTION = 0.6  # of the same; the gap keeps the warning from flapping


class DrafterHealth:
    """Compares each model drafter's acceptance rate while serving with the rate that its training measured.

    Both rates are for the first draft token of a greedy request. `trained_acceptance` is by the drafter's name, and
    `warn` is called with a name and a description of the problem.
    """

    def __init__(self, trained_acceptance: Mapping[str, float], warn: Callable[[str, str], None]) -> None:
        self.acceptance: dict[str, float] = {}  # the recent rate, by the drafter's name
        self._trained_acceptance = dict(trained_acceptance)
        self._warn = warn
        self._num_trials: dict[str, int] = {}
        self._trained_for_other_target: set[str] = set()
        self._underperforming: set[str] = set()

    def is_suspect(self, name: str) -> bool:
        """Whether a warning about this drafter still stands. This is the `drafter_suspect` metric."""
        return name in self._trained_for_other_target or name in self._underperforming

    def replace_drafter(self, name: str, trained_acceptance: float) -> None:
        """Forgets all that was observed under this name. A drafter that raydec didn't train has an acceptance of 0."""
        self.acceptance.pop(name, None)
        self._num_trials.pop(name, None)
        self._trained_for_other_target.discard(name)
        self._underperforming.discard(name)
        self._trained_acceptance[name] = trained_acceptance

    def report_target_mismatch(self, name: str) -> None:
        """Reports that a drafter's checkpoint names a different target from the one being served."""
        self._trained_for_other_target.add(name)
        self._warn(name, "it was trained for other weights than this target's, so it may gain little")

    def observe(self, step_record: StepRecord) -> None:
        """Compares each first draft token with the target's token, whether or not the draft was verified."""
        first_drafts = {
            proposal.request_id: proposal.tokens[0]
            for proposal in step_record.draft_result.proposals
            if proposal.source == MODELLED and proposal.tokens
        }
        if not first_drafts:
            return
        drafters = {sequence.id: sequence.request.drafter for sequence in step_record.decoding}
        for segment, sampling_input, output in step_record.samples():
            request_id = segment.request_id
            if request_id in first_drafts and sampling_input.sampling.greedy:
                self._record(drafters[request_id], correct=first_drafts[request_id] == output.tokens[0])

    def _record(self, name: str, correct: bool) -> None:
        num_trials = min(self._num_trials.get(name, 0) + 1, _MAX_TRIALS)
        rate = self.acceptance.get(name, 0.0)
        rate += (float(correct) - rate) / num_trials
        self._num_trials[name] = num_trials
        self.acceptance[name] = rate

        trained = self._trained_acceptance.get(name, 0.0)
        if rate >= _RECOVERED_FRACTION * trained:
            self._underperforming.discard(name)
        elif num_trials >= _MIN_TRIALS and rate < _WARN_BELOW_FRACTION * trained and name not in self._underperforming:
            self._underperforming.add(name)
            self._warn(name, f"{rate:.0%} of its first drafts are accepted, against {trained:.0%} when it was trained")
