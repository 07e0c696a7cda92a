"""One worker's part in a training job. All workers answer prompts and train; the first also evaluates and saves."""

import gc
import json
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raydec.core.errors import SetupError
from raydec.engine.startup.machine import usable_cores
from raydec.training.drafter_folder import StudentFactory, save_drafter
from raydec.training.evaluate import (
    ExampleDrafts,
    acceptance_report,
    calibration_report,
    draft_example,
    fit_confidence_head,
)
from raydec.training.generation import ExampleGenerator
from raydec.training.job import TimeBudget, TrainingJob
from raydec.training.report import CHART_FILE, REPORT_FILE, REPORT_VERSION, write_chart
from raydec.training.setup import TrainingSetup
from raydec.training.speed import measure_speed
from raydec.training.students import Student
from raydec.training.trainer import (
    Trainer,
    mean_over_workers,
    reduced_vocabulary,
    scheduled_rate_factor,
    shuffled_epochs,
)
from raydec.training.workspace import DataSplit, Workspace, split_examples

ProgressCallback = Callable[
    [float, str], None
]  # takes the share of the job's time that has passed, and a line of status

_MIN_ANSWERS_PER_WORKER = 4  # generated even if the deadline has passed
_INITIALIZATION_EXAMPLES = 64

_STEPS_PER_CURVE_POINT = 20
_MIN_CHECKPOINTS_PER_JOB = 10
_MAX_SECONDS_BETWEEN_CHECKPOINTS = 60.0
_MIN_TRAINING_SECONDS = 1e-6  # keeps the progress finite when no time is left

_MIN_EVALUATED_EXAMPLES = 4  # evaluated even if the deadline has passed
_EVALUATION_TIME_PARTS = 6  # each held-out set gets one part of the time left, and timing gets the rest


class TrainingRun:
    """Runs a job from wherever its working folder shows that an earlier attempt stopped.

    With several workers, torch.distributed must be initialised. `workers_here` of them share this machine's cores.
    """

    def __init__(self, job: TrainingJob, setup: TrainingSetup, show: ProgressCallback, workers_here: int = 1) -> None:
        self._job = job
        self._setup = setup
        self._show_progress = show
        self._workspace = Workspace(job.working_folder)
        self._worker_index = dist.get_rank() if dist.is_initialized() else 0
        self._num_workers = dist.get_world_size() if dist.is_initialized() else 1
        self._clock = TimeBudget(job, self._workspace.read_progress().get("spent", 0.0))
        settings = setup.resolved.settings
        threads = settings.threads or max(usable_cores() // (workers_here * settings.num_ranks), 1)
        self._resolved = replace(setup.resolved, settings=replace(settings, threads=threads))
        self._students = StudentFactory(setup.resolved.target, self._workspace.drafter_folder)
        self._device = self._students.device

    def run(self) -> None:
        if not self._workspace.read_progress().get("answered"):
            self._generate_examples()
            gc.collect()  # frees the target's memory, and ends its other ranks
        self._mean_over_workers(0.0)  # a barrier: afterwards every worker's examples are on disk
        self._record_progress(answered=True)
        split = self._split_examples()

        student, token_counts = self._new_student(split.training)
        vocabulary = reduced_vocabulary(token_counts)
        untrained = self._draft_examples(student, vocabulary, split.test[:_MIN_EVALUATED_EXAMPLES], self._clock.now)
        history = {
            "answers": len(split.training),
            "tokens_a_step_before": acceptance_report(untrained)["tokens_a_step"],
        }
        history |= self._train(student, token_counts, split.training)
        if self._worker_index == 0:
            self._evaluate_and_save(student, vocabulary, split, history)

    def _record_progress(self, status: str | None = None, **values: Any) -> None:
        """On the first worker, saves `values` and the time spent for a later attempt, and shows any `status`."""
        if self._worker_index == 0:
            self._workspace.update_progress(spent=self._clock.now, **values)
            if status:
                self._show_progress(min(self._clock.now / self._clock.deadline, 1.0), status)

    def _mean_over_workers(self, value: float) -> float:
        return float(mean_over_workers(torch.tensor([value], device=self._device)))

    def _generate_examples(self) -> None:
        """Answers this worker's share of the prompts, until they, its time or its disk space run out."""
        workspace = self._workspace
        clock = self._clock
        prompts = self._setup.prompts
        self._record_progress("Loading the target")
        generator = ExampleGenerator(self._resolved, self._students.learned.taps, self._job.max_tokens)

        own_indices = range(self._worker_index, len(prompts), self._num_workers)
        done = set(workspace.example_indices()).intersection(own_indices)
        waiting = [index for index in reversed(own_indices) if index not in done]  # the next is at the end
        free_bytes = self._job.disk_gb * 1e9 / self._num_workers
        free_bytes -= sum(workspace.example_bytes(index) for index in done)
        earlier_deadline = workspace.read_progress().get("answering_end", clock.deadline)
        deadline = max(min(earlier_deadline, clock.generation_deadline()), 0.0)
        self._record_progress(answering_end=deadline)

        is_last_step = False
        while not is_last_step:
            while waiting and generator.has_room and generator.max_disk_bytes_with(prompts[waiting[-1]]) <= free_bytes:
                index = waiting.pop()
                generator.add(index, prompts[index])
            if not generator.busy:
                return
            is_last_step = clock.now > deadline and len(done) >= _MIN_ANSWERS_PER_WORKER
            for index, example in generator.step(is_last_step):
                workspace.save_example(index, example)
                free_bytes -= workspace.example_bytes(index)
                done.add(index)
                self._record_progress(f"Answering prompts: {len(done) * self._num_workers} of {len(prompts)}")

    def _split_examples(self) -> DataSplit:
        """Splits the examples that have an anchor. If a set is empty, the next attempt generates more."""
        cpu = torch.device("cpu")
        workspace = self._workspace
        usable = [index for index in workspace.example_indices() if len(workspace.load_example(index, cpu).anchors)]
        split = split_examples(usable)
        if not (split.training and split.calibration and split.test):
            self._record_progress(answered=False)
            raise SetupError(f"only {len(usable)} answers were made; give more --minutes, --disk-gb or prompts")
        return split

    def _new_student(self, training: list[int]) -> tuple[Student, Tensor]:
        """Returns the student before training, and how often each token occurs. Both are the same on every worker."""
        first_examples = [
            self._workspace.load_example(each, self._device) for each in training[:_INITIALIZATION_EXAMPLES]
        ]
        student = self._students.start(first_examples, self._job.init)
        token_counts = torch.zeros(len(student.lm_head), device=self._device)
        for index in training:
            token_counts += self._workspace.load_example(index, self._device).token_counts(len(token_counts))
        return student, token_counts

    def _train(self, student: Student, token_counts: Tensor, training: list[int]) -> dict[str, Any]:
        """Trains until the deadline, and for at least one step. Returns the report's fields about training."""
        clock = self._clock
        trainer = Trainer(student, token_counts, self._resolved.target.spec.logit_scale, bool(self._job.init))

        num_steps = 0
        curve: list[list[float]] = []  # [step, accuracy of the first draft token]
        started_at = self._mean_over_workers(clock.now)
        if checkpoint := self._workspace.load_checkpoint(self._device):
            num_steps = checkpoint["steps"]
            curve = checkpoint["curve"]
            started_at = checkpoint["began"]
            student.load_state_dict(checkpoint["student"])
            trainer.optimizer.load_state_dict(checkpoint["optimizer"])
            self._record_progress(f"Resuming after step {num_steps}")

        seed = num_steps * self._num_workers + self._worker_index
        torch.manual_seed(seed)
        examples = (self._workspace.load_example(index, self._device) for index in shuffled_epochs(training, seed))
        training_seconds = max(clock.training_deadline - started_at, _MIN_TRAINING_SECONDS)
        checkpoint_interval = min(clock.deadline / _MIN_CHECKPOINTS_PER_JOB, _MAX_SECONDS_BETWEEN_CHECKPOINTS)
        saved_at = clock.now
        accuracies: list[float] = []  # since the curve's last point
        while True:
            now = self._mean_over_workers(clock.now)  # so that all workers use one rate, and stop at the same step
            if num_steps and now >= clock.training_deadline:
                return {"training_steps": num_steps, "curve": curve}
            progress = min((now - started_at) / training_seconds, 1.0) if num_steps else 0.0
            accuracies.append(trainer.step(examples, scheduled_rate_factor(progress)))
            num_steps += 1

            if len(accuracies) == _STEPS_PER_CURVE_POINT or not curve:
                accuracy = sum(accuracies) / len(accuracies)
                curve.append([num_steps, accuracy])
                accuracies = []
                self._record_progress(f"Training: step {num_steps}, with {accuracy:.0%} of first draft tokens correct")
            out_of_time = clock.now >= clock.training_deadline
            if self._worker_index == 0 and (out_of_time or now - saved_at > checkpoint_interval):
                checkpoint = {
                    "steps": num_steps,
                    "curve": curve,
                    "began": started_at,
                    "student": student.state_dict(),
                    "optimizer": trainer.optimizer.state_dict(),
                }
                self._workspace.save_checkpoint(checkpoint)
                saved_at = now

    def _draft_examples(
        self, student: Student, vocabulary: Tensor, indices: list[int], deadline: float
    ) -> list[ExampleDrafts]:
        """Drafts for as many of the examples as there is time for."""
        results: list[ExampleDrafts] = []
        for index in indices:
            if len(results) < _MIN_EVALUATED_EXAMPLES or self._clock.now < deadline:
                results.append(draft_example(student, self._workspace.load_example(index, self._device), vocabulary))
        return results

    def _evaluate_and_save(
        self, student: Student, vocabulary: Tensor, split: DataSplit, history: dict[str, Any]
    ) -> None:
        """Fits the confidence head, writes the drafter and its report, and moves their folder to `--out`."""
        clock = self._clock
        folder = self._workspace.drafter_folder
        self._record_progress("Evaluating on held-out prompts")
        seconds_per_set = (clock.deadline - clock.now) / _EVALUATION_TIME_PARTS
        calibration_drafts = self._draft_examples(student, vocabulary, split.calibration, clock.now + seconds_per_set)
        confidence_head = fit_confidence_head(calibration_drafts)
        test_drafts = self._draft_examples(student, vocabulary, split.test, clock.now + seconds_per_set)
        report: dict[str, Any] = {"version": REPORT_VERSION, "held_out": len(test_drafts)}
        report |= history | acceptance_report(test_drafts)
        report["calibration"] = calibration_report(test_drafts, confidence_head)

        extras = {"vocabulary": vocabulary, "confidence": confidence_head}
        config = self._students.config
        save_drafter(folder, config, student, extras, self._setup.target_fingerprint, report["acceptance"])
        if find_spec("matplotlib"):
            write_chart(report, folder / CHART_FILE)

        self._record_progress("Timing the drafter against no speculation")
        test_prompts = [self._setup.prompts[index] for index in split.test]
        report["speed"] = measure_speed(self._job, folder, test_prompts, clock)
        (folder / REPORT_FILE).write_text(json.dumps(report, indent=1) + "\n")
        folder.replace(self._job.out)
