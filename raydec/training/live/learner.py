"""The trainer's loop. Every worker trains; the first also keeps the buffer, judges and saves."""

import copy
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch.utils._python_dispatch import TorchDispatchMode

from raydec.core.request import DEFAULT_DRAFTER
from raydec.core.settings import ServeSettings
from raydec.engine.startup.checkpoints import open_checkpoint
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.models.learned.config import ConfigJson
from raydec.models.weights.source import read_json
from raydec.telemetry.logs import log
from raydec.training.drafter_config import live_config
from raydec.training.drafter_folder import StudentFactory
from raydec.training.example import Example
from raydec.training.live.buffer import ReplayBuffer
from raydec.training.live.folder import BusySignal, LearningFolder, write_whole
from raydec.training.live.recorder import INBOX_SHARE
from raydec.training.live.request_file import read_serving_state
from raydec.training.live.versions import MAX_JUDGED_REQUESTS, Versions
from raydec.training.trainer import EXAMPLES_PER_STEP, Trainer, mean_over_workers, reduced_vocabulary

_POLL_SECONDS = 0.2
_PROGRESS_INTERVAL_SECONDS = 2.0
_FIRST_EXAMPLES = 16  # that a student is initialised from
_MIN_JUDGED_REQUESTS = 3
_MAX_EPOCHS = 6  # further passes over the same requests would only memorise them
_WARM_UP_STEPS = 10
# The candidate is a moving average of the student's weights, which does what a decaying learning rate would. It covers
# about this share of the steps so far, up to a limit.
_AVERAGED_SHARE = 0.125
_MAX_AVERAGED_STEPS = 100
# A candidate is judged once the steps have grown by this share, within these limits, or when there is nothing to learn.
_JUDGING_GROWTH = 0.25
_MIN_STEPS_TO_JUDGE = 20
_MAX_SECONDS_TO_JUDGE = 300


class _BeforeEachOperation(TorchDispatchMode):
    """Calls a function before every tensor operation, in the backward pass and the optimizer too."""

    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__()
        self._function = function

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._function()
        return func(*args, **kwargs or {})


class Learner:
    """Goes on from whatever the folder holds. With several workers, torch.distributed must be initialised."""

    def __init__(self, resolved: ResolvedConfig) -> None:
        settings = resolved.settings
        assert isinstance(settings, ServeSettings) and settings.learn
        self._target = resolved.target
        self._is_first = not dist.is_initialized() or dist.get_rank() == 0
        self._num_workers = dist.get_world_size() if dist.is_initialized() else 1
        self._folder = LearningFolder(settings.learn)
        starting = resolved.model_drafters.get(DEFAULT_DRAFTER)
        self._starting_drafter = str(starting.source.small_files()) if starting else None
        fingerprint = open_checkpoint(self._target).fingerprint()
        self._folder.claim(fingerprint, resolved.captured_taps)
        if self._is_first:
            self._folder.lock_for_trainer()
            if self._folder.current_version() is None:
                self._write_student_config(live_config(resolved))
        if dist.is_initialized():
            dist.barrier()

        self._busy = None if settings.learn_workers else BusySignal(self._folder)
        self._students = StudentFactory(self._target, self._folder.student, use_gpu=bool(settings.learn_workers))
        max_bytes = (1 - INBOX_SHARE) * settings.learn_disk_gb * 1e9
        self._buffer = ReplayBuffer(self._folder, max_bytes, self._target.spec.vocab_size, self._students.device)
        self._progress = self._folder.read_progress()
        self._progress.trainer_pid = os.getpid()
        self._versions = Versions(self._folder, self._progress, self._students, self._starting_drafter, fingerprint)
        self._trainer: Trainer | None = None
        self._num_steps = 0
        self._num_draws = 0  # that count against `_MAX_EPOCHS`
        self._judged_step = 0
        self._judged_at = time.monotonic()
        self._newest_judged = ""  # the name of a held-out request
        self._examples = self._draw_examples()

    def _write_student_config(self, config: ConfigJson) -> None:
        """Until a version is published, a restart with another `--drafter` starts again from that one."""
        path = self._folder.student / "config.json"
        if not path.exists() or read_json(path) != config:
            self._folder.checkpoint.unlink(missing_ok=True)
            self._folder.student.mkdir(exist_ok=True)
            write_whole(path, lambda temporary: temporary.write_text(json.dumps(config, indent=1)))

    def run(self) -> None:
        while True:
            if not self.advance():
                time.sleep(_POLL_SECONDS)

    def advance(self) -> bool:
        """Takes new requests, trains for a step if they leave something to learn, and judges when that is due.

        Returns whether it trained.
        """
        self._keep_house()
        # A low priority is not enough to give way, since a rank's threads yield their cores between kernels.
        with _BeforeEachOperation(self._give_way) if self._busy else nullcontext():
            can_train = self._agree(self._has_something_to_learn()) and (self._trainer is not None or self._start())
            if can_train:
                self._train_step()
            if self._is_first and self._trainer and self._judging_is_due(can_train):
                self._judge_and_save()
        return can_train

    def _agree(self, condition: bool) -> bool:
        """Returns whether the condition holds on every worker."""
        return float(mean_over_workers(torch.tensor([float(condition)], device=self._students.device))) == 1

    def _keep_house(self) -> None:
        if not self._is_first:
            self._buffer.refresh()
            return
        for state in self._buffer.take_new():
            self._progress.num_requests += 1
            self._versions.observe(state)
        if time.time() - self._progress.updated_at > _PROGRESS_INTERVAL_SECONDS:
            self._write_progress()

    def _write_progress(self) -> None:
        self._progress.updated_at = time.time()
        with suppress(OSError):  # the trainer then seems to be down, which is near the truth
            self._folder.write_progress(self._progress)

    def _give_way(self) -> None:
        while self._busy and self._busy.any_replica_is_busy():
            time.sleep(_POLL_SECONDS)
            self._keep_house()

    def _has_something_to_learn(self) -> bool:
        num_stored = len(self._buffer.training)
        if not self._is_first:
            return num_stored > 0
        allowed_draws = _MAX_EPOCHS * self._progress.num_requests
        self._num_draws = max(self._num_draws, allowed_draws - _MAX_EPOCHS * (num_stored + len(self._buffer.held_out)))
        return num_stored >= _FIRST_EXAMPLES and self._num_draws < allowed_draws

    def _draw_examples(self) -> Iterator[Example]:
        for example in self._buffer.draws():
            if example is not None:
                yield example
            elif not self._buffer.training:  # every request has just expired
                time.sleep(_POLL_SECONDS)
                self._keep_house()

    def _start(self) -> bool:
        """Builds the student, from the checkpoint if that can be read, or else from the drafter in use."""
        examples = [each for name in self._buffer.training[-_FIRST_EXAMPLES:] if (each := self._buffer.load(name))]
        if not self._agree(bool(examples)):
            return False
        current = self._folder.current_version()
        drafter = self._starting_drafter if current is None else str(self._folder.version_path(current))
        self._student = self._students.start(examples, drafter)
        for tensor in self._student.state_dict().values() if dist.is_initialized() else ():
            dist.broadcast(tensor, 0)
        self._average = copy.deepcopy(self._student)
        fine_tuning = self._starting_drafter is not None
        self._trainer = Trainer(self._student, self._buffer.token_counts, self._target.spec.logit_scale, fine_tuning)
        self._resume(self._trainer)
        if self._is_first and self._buffer.training:
            self._versions.observe(read_serving_state(self._folder.examples / self._buffer.training[-1]))
        return True

    def _resume(self, trainer: Trainer) -> None:
        try:
            checkpoint = torch.load(self._folder.checkpoint, self._students.device, weights_only=True)
        except FileNotFoundError:
            return
        except Exception as error:  # torch raises many types for a damaged file
            log("checkpoint_unreadable", "warning", path=str(self._folder.checkpoint), cause=type(error).__name__)
            return
        self._student.load_state_dict(checkpoint["student"])
        self._average.load_state_dict(checkpoint["average"])
        trainer.optimizer.load_state_dict(checkpoint["optimizer"])
        self._buffer.token_counts.copy_(checkpoint["token_counts"])
        self._num_steps = checkpoint["steps"]
        self._judged_step = checkpoint["steps"]
        self._num_draws = checkpoint["draws"]

    def _train_step(self) -> None:
        assert self._trainer
        self._num_steps += 1
        self._trainer.step(self._examples, min(self._num_steps / _WARM_UP_STEPS, 1.0))
        self._num_draws += EXAMPLES_PER_STEP * self._num_workers
        self._progress.num_training_steps = self._num_steps
        weight = 1 / min(1 + _AVERAGED_SHARE * (self._num_steps - 1), _MAX_AVERAGED_STEPS)
        with torch.no_grad():
            for average, parameter in zip(self._average.parameters(), self._student.parameters(), strict=True):
                average.lerp_(parameter, weight)

    def _judging_is_due(self, is_training: bool) -> bool:
        held_out = self._buffer.held_out
        if len(held_out) < _MIN_JUDGED_REQUESTS:
            return False
        num_new_steps = self._num_steps - self._judged_step
        if num_new_steps >= max(_JUDGING_GROWTH * self._judged_step, _MIN_STEPS_TO_JUDGE):
            return True
        if (num_new_steps or self._progress.problem) and time.monotonic() - self._judged_at > _MAX_SECONDS_TO_JUDGE:
            return True
        has_news = num_new_steps >= _MIN_STEPS_TO_JUDGE or held_out[-1] != self._newest_judged
        return not is_training and has_news

    def _judge_and_save(self) -> None:
        assert self._trainer
        if not all(parameter.isfinite().all() for parameter in self._average.parameters()):
            raise FloatingPointError("the student's weights are not finite, so it starts again from its checkpoint")
        names = self._buffer.held_out[-MAX_JUDGED_REQUESTS:]
        held_out = {name: example for name in names if (example := self._buffer.load(name))}
        self._progress.problem = None
        with self._surviving_a_full_disk():
            if held_out:
                self._versions.roll_back_if_worse(held_out)
                self._versions.publish_if_better(self._average, reduced_vocabulary(self._buffer.token_counts), held_out)
        checkpoint = {
            "steps": self._num_steps,
            "draws": self._num_draws,
            "student": self._student.state_dict(),
            "average": self._average.state_dict(),
            "optimizer": self._trainer.optimizer.state_dict(),
            "token_counts": self._buffer.token_counts,
        }

        def save(path: Path) -> None:
            path.touch(mode=0o600)
            torch.save(checkpoint, path)

        with self._surviving_a_full_disk():
            write_whole(self._folder.checkpoint, save)
        self._judged_step = self._num_steps
        self._judged_at = time.monotonic()
        self._newest_judged = names[-1]
        self._write_progress()

    @contextmanager
    def _surviving_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, RuntimeError) as error:  # torch.save raises the last for a failed write
            self._progress.problem = str(error).strip().splitlines()[0]
            log("learning_not_saved", "warning", folder=str(self._folder.path), cause=self._progress.problem)
