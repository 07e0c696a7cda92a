"""One worker's part in a run: answer prompts, train, and on the first worker, judge and write the drafter."""

import json
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor

from raydec.core.errors import SetupError
from raydec.engine.startup.build import build_kernels
from raydec.engine.startup.checkpoints import open_checkpoint
from raydec.models.learned.config import read_learned
from raydec.models.learned.spec import EXTRAS_FILE, RECORD_VERSION
from raydec.models.sharding import Shard
from raydec.models.weights.parameters import Parameters
from raydec.models.weights.source import SINGLE_FILE, locate, read_json
from raydec.models.weights.weight_map import outer_weight_map
from raydec.training import evaluate
from raydec.training.capture import Capture
from raydec.training.fit import Trainer, common_tokens, mean_over_workers, shuffled_for_ever
from raydec.training.initial import initialize
from raydec.training.job import TimeBudget, TrainingJob
from raydec.training.network import Student
from raydec.training.report import CHART_FILE, REPORT_FILE, REPORT_VERSION, write_chart
from raydec.training.setup import Setup
from raydec.training.speed import measure_speed
from raydec.training.workspace import Workspace, is_held_out

Show = Callable[[float, str], None]  # takes the share of the time that has gone, and what is happening
_SAVES, _LONGEST_UNSAVED = 10, 60.0  # checkpoints in a run, and seconds between them
_LEAST_ANSWERS = 4  # of a worker, however late it starts
_STEPS_A_POINT = 20  # of the learning curve


class TrainingRun:
    def __init__(self, job: TrainingJob, setup: Setup, show: Show, workers_here: int = 1) -> None:
        self._job, self._setup, self._workspace = job, setup, Workspace(job.work)
        self._rank, self._size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._clock, self._show = TimeBudget(job, self._workspace.notes().get("spent", 0.0)), show
        self._kernels, self._target = build_kernels(setup.resolved, workers_here), setup.resolved.target
        self._device = self._kernels.device
        described = read_learned(locate(str(self._workspace.drafter)), self._target.spec)
        assert described
        self._network, self._learned = described

    def run(self) -> None:
        if not self._workspace.notes().get("answered"):
            self._answer_prompts()
        self._agreed(0.0)  # every worker's examples are on disk
        self._note(answered=True)
        indices = [i for i in self._workspace.indices() if len(self._workspace.load(i, torch.device("cpu")).anchors)]
        held_out, training = [i for i in indices if is_held_out(i)], [i for i in indices if not is_held_out(i)]
        fitting, judging = held_out[::2], held_out[1::2]
        if not (training and fitting and judging):
            self._note(answered=False)
            raise SetupError(f"only {len(indices)} answers were made; give more --minutes, --disk-gb or prompts")
        student, vocabulary = self._new_student(training)
        trials = self._try(student, vocabulary, judging[:4], self._clock.now)
        history = {"answers": len(training), "tokens_a_step_before": evaluate.acceptance(trials)["tokens_a_step"]}
        history |= self._train(student, vocabulary, training)
        if self._rank == 0:
            self._finish(student, vocabulary, fitting, judging, history)

    def _note(self, doing: str | None = None, **values: Any) -> None:
        if self._rank == 0:
            self._workspace.note(spent=self._clock.now, **values)
            if doing:
                self._show(min(self._clock.now / self._clock.end, 1.0), doing)

    def _agreed(self, value: float) -> float:
        return float(mean_over_workers(torch.tensor([value], device=self._device)))

    def _answer_prompts(self) -> None:
        job, workspace, clock = self._job, self._workspace, self._clock
        self._note("Loading the target")
        capture = Capture(self._setup.resolved, self._kernels, self._learned.taps, job.max_tokens)
        own = range(self._rank, len(self._setup.prompts), self._size)
        done = set(workspace.indices()).intersection(own)
        waiting, room = [index for index in reversed(own) if index not in done], job.disk_gb * 1e9 / self._size
        room -= sum(workspace.bytes_of(index) for index in done)
        end = max(min(workspace.notes().get("answering_end", clock.end), clock.generating_end()), 0.0)
        self._note(answering_end=end)
        last = False
        while not last:
            while waiting and capture.has_room and capture.bytes_with(self._setup.prompts[waiting[-1]]) <= room:
                capture.add(waiting[-1], self._setup.prompts[waiting.pop()])
            if not capture.busy:
                return
            last = clock.now > end and len(done) >= _LEAST_ANSWERS
            for index, example in capture.step(last):
                workspace.save(index, example)
                room -= workspace.bytes_of(index)
                done.add(index)
                self._note(f"Answering prompts: {len(done) * self._size} of {len(self._setup.prompts)}")

    def _new_student(self, training: list[int]) -> tuple[Student, Tensor]:
        """The same on every worker. Also returns its reduced vocabulary."""
        checkpoint = open_checkpoint(self._target)
        outer = Parameters(checkpoint, outer_weight_map(checkpoint.spec, Shard(), checkpoint.entries), self._kernels)
        embedding = outer.floats("embedding").to(self._device)
        head = outer.floats("head").to(self._device) if "head" in outer else embedding
        torch.manual_seed(0)
        student = Student(self._network, self._learned, embedding, head).to(self._device)
        counts, squares = torch.zeros(len(head), dtype=torch.int64, device=self._device), list[Tensor]()
        for index in training:
            tokens, states, anchors = self._workspace.load(index, self._device)
            counts += tokens[anchors[0] :].bincount(minlength=len(head))
            squares += [states[anchors - 1, :-1].flatten(1).float().square().mean(0)] if len(squares) < 64 else []
        student.tap_scales.copy_(torch.stack(squares).mean(0).add(1e-12).rsqrt())
        if self._job.init:
            tensors = {k: v for path in locate(self._job.init).weight_files() for k, v in load_file(path).items()}
            student.start_from({name: tensors[name] for name, _ in student.named_parameters()})
        else:
            initialize(student, [self._workspace.load(index, self._device) for index in training[:16]])
        return student, common_tokens(counts)

    def _train(self, student: Student, vocabulary: Tensor, training: list[int]) -> dict[str, Any]:
        clock, rate = self._clock, (0.3 if self._job.init else 1.0) * min(1 / self._network.hidden_size, 5e-3)
        trainer = Trainer(student, vocabulary, self._target.spec.logit_scale, rate)
        state: dict[str, Any] = {"steps": 0, "curve": [], "began": self._agreed(clock.now)}
        state |= (saved := self._workspace.load_checkpoint(self._device))
        if saved:
            student.load_state_dict(saved["student"])
            trainer.optimizer.load_state_dict(saved["optimizer"])
            self._note(f"Resuming after step {state['steps']}")
        torch.manual_seed(seed := state["steps"] * self._size + self._rank)
        examples = (self._workspace.load(index, self._device) for index in shuffled_for_ever(training, seed))
        saved_at, rights = clock.now, list[float]()
        while (now := self._agreed(clock.now)) < clock.training_end or not state["steps"]:
            progress = min((now - state["began"]) / max(clock.training_end - state["began"], 1e-6), 1.0)
            rights.append(trainer.step(examples, progress if state["steps"] else 0.0))
            state["steps"] += 1
            if len(rights) == _STEPS_A_POINT or not state["curve"]:
                state["curve"].append([state["steps"], sum(rights) / len(rights)])
                self._note(f"Training: step {state['steps']}, with {state['curve'][-1][1]:.0%} of first drafts right")
                rights = []
            ending = clock.now >= clock.training_end
            if self._rank == 0 and (ending or now - saved_at > min(clock.end / _SAVES, _LONGEST_UNSAVED)):
                tensors = {"student": student.state_dict(), "optimizer": trainer.optimizer.state_dict()}
                self._workspace.save_checkpoint(state | tensors)
                saved_at = now
        return {"training_steps": state["steps"], "curve": state["curve"]}

    def _try(self, student: Student, vocabulary: Tensor, indices: list[int], end: float) -> list[evaluate.Trial]:
        trials: list[evaluate.Trial] = []
        for index in indices:
            if len(trials) < 4 or self._clock.now < end:
                trials.append(evaluate.try_on(student, self._workspace.load(index, self._device), vocabulary))
        return trials

    def _finish(
        self, student: Student, vocabulary: Tensor, fitting: list[int], judging: list[int], history: dict[str, Any]
    ) -> None:
        clock, folder = self._clock, self._workspace.drafter
        self._note("Evaluating on held-out prompts")
        part = (clock.end - clock.now) / 6
        confidence = evaluate.fit_confidence(self._try(student, vocabulary, fitting, clock.now + part))
        trials = self._try(student, vocabulary, judging, clock.now + part)
        report = {"version": REPORT_VERSION, "held_out": len(trials)} | history | evaluate.acceptance(trials)
        report["calibration"] = evaluate.calibration(trials, confidence)
        record = {
            "version": RECORD_VERSION,
            "target_fingerprint": self._setup.fingerprint,
            "acceptance": report["acceptance"],
        }
        config = read_json(folder / "config.json") | {"raydec": record}
        save_file(student.exported(), folder / SINGLE_FILE, {"format": "pt"})
        save_file({"vocabulary": vocabulary.cpu(), "confidence": confidence}, folder / EXTRAS_FILE)
        (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
        if find_spec("matplotlib"):
            write_chart(report, folder / CHART_FILE)
        self._note("Timing it against no speculation")
        report["speed"] = measure_speed(self._job, folder, [self._setup.prompts[index] for index in judging], clock)
        (folder / REPORT_FILE).write_text(json.dumps(report, indent=1) + "\n")
        folder.replace(self._job.out)
