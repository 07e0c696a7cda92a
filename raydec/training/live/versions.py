"""Decides which drafter the replicas should run: it publishes a better candidate, and rolls back a worse one."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from raydec.core.speculation.cost_model import DraftCostModel
from raydec.telemetry.logs import log
from raydec.training.drafter_folder import StudentFactory, save_drafter
from raydec.training.example import Example
from raydec.training.live.folder import DrafterVersion, LearningFolder, LearningProgress, write_whole
from raydec.training.live.judge import RequestDrafts, Verdict, draft_request, judge
from raydec.training.live.request_file import ServingState, made_at
from raydec.training.students import Student

MAX_JUDGED_REQUESTS = 24  # the newest that are held out
_MIN_IMPROVEMENT = 1.01  # in expected speed, for a candidate to be worth a swap
_ROLLBACK_RATIO = 1.02  # by which the previous version must beat the current one, on requests that came after it
_MIN_ROLLBACK_REQUESTS = 4
_MAX_LISTED_VERSIONS = 64


@dataclass
class _Contender:
    """A drafter under judgement. With no student, it is the n-gram drafter."""

    student: Student | None = None
    vocabulary: Tensor | None = None
    drafts: dict[str, RequestDrafts] = field(default_factory=dict)  # by the held-out request's name


class Versions:
    """`progress.versions` is kept up to date. `starting_drafter` is what the replicas run before the first version."""

    def __init__(
        self,
        folder: LearningFolder,
        progress: LearningProgress,
        students: StudentFactory,
        starting_drafter: str | None,
        target_fingerprint: str,
    ) -> None:
        self._folder = folder
        self._progress = progress
        self._students = students
        self._starting_drafter = starting_drafter
        self._target_fingerprint = target_fingerprint
        self._loaded: dict[int | None, _Contender] = {}  # by version; None is the starting drafter
        self._step_seconds: list[float] = []
        self._draft_seconds: list[float] = []
        self._mark_current()

    def observe(self, state: ServingState) -> None:
        """Takes a replica's latest costs, and its measurements of the version that it ran."""
        self._step_seconds = state.step_seconds
        self._draft_seconds = state.draft_seconds or self._draft_seconds or self._prior_draft_seconds()
        for version in self._progress.versions:
            if version.number == state.version:
                version.measured_gain = state.gain
                version.measured_acceptance = state.acceptance

    def roll_back_if_worse(self, held_out: dict[str, Example]) -> None:
        """Compares the current version with the one that it replaced, on requests that neither was chosen on."""
        current = next((each for each in self._progress.versions if each.state == "current"), None)
        previous = self._previous_version()
        if current is None or previous is None:
            return
        since = {name: example for name, example in held_out.items() if made_at(name) > current.published_at}
        if len(since) < _MIN_ROLLBACK_REQUESTS:
            return
        current_gain = self._judge(self._contender(current.number), since).gain
        previous_gain = self._judge(self._contender(previous), since).gain
        if previous_gain > _ROLLBACK_RATIO * current_gain:
            self._folder.make_current(previous, None)
            current.state = "rolled back"
            self._mark_current()
            log("drafter_rolled_back", "warning", version=current.number, gain=current_gain, to=previous)

    def publish_if_better(self, student: Student, vocabulary: Tensor, held_out: dict[str, Example]) -> None:
        current = self._folder.current_version()
        candidate = _Contender(student, vocabulary)
        verdict = self._judge(candidate, held_out)
        if not verdict.gain > _MIN_IMPROVEMENT * self._judge(self._contender(current), held_out).gain:
            return
        number = max(self._folder.version_numbers(), default=0) + 1

        def save(path: Path) -> None:
            path.mkdir()
            extras = {"vocabulary": vocabulary}
            save_drafter(path, self._students.config, student, extras, self._target_fingerprint, verdict.acceptance)

        write_whole(self._folder.version_path(number), save)
        self._folder.make_current(number, current)
        progress = self._progress
        version = DrafterVersion(number, time.time(), progress.num_requests, verdict.acceptance[0], verdict.gain)
        progress.versions = [*progress.versions, version][-_MAX_LISTED_VERSIONS:]
        self._mark_current()
        self._loaded = {current: self._loaded[current]}
        self._contender(number).drafts = candidate.drafts
        log("drafter_published", version=number, acceptance=version.expected_acceptance, gain=version.expected_gain)

    def _mark_current(self) -> None:
        """The link is the truth, since a kill may come between changing it and writing the progress."""
        current = self._folder.current_version()
        for version in self._progress.versions:
            if version.number == current:
                version.state = "current"
            elif version.state == "current":
                version.state = "replaced"

    def _previous_version(self) -> int | None:
        current = self._folder.current_version() or 0
        on_disk = self._folder.version_numbers()
        replaced = [each.number for each in self._progress.versions if each.state == "replaced"]
        return max((number for number in replaced if number < current and number in on_disk), default=None)

    def _contender(self, version: int | None) -> _Contender:
        if version not in self._loaded:
            drafter = self._starting_drafter if version is None else str(self._folder.version_path(version))
            self._loaded[version] = _Contender(*self._students.load(drafter)) if drafter else _Contender()
        return self._loaded[version]

    def _judge(self, contender: _Contender, held_out: dict[str, Example]) -> Verdict:
        depth = len(self._step_seconds) - 1
        for name, example in held_out.items():
            if name not in contender.drafts:
                contender.drafts[name] = draft_request(example, contender.student, contender.vocabulary, depth)
        drafts = [contender.drafts[name] for name in held_out]
        contender.drafts = dict(sorted(contender.drafts.items())[-MAX_JUDGED_REQUESTS:])
        return judge(drafts, self._step_seconds, self._draft_seconds)

    def _prior_draft_seconds(self) -> list[float]:
        """What the gate would expect of the student's model, before it has timed one."""
        cost = DraftCostModel(self._students.cost)
        return [cost.round_seconds(1, depth) for depth in range(1, len(self._step_seconds))]
