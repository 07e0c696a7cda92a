"""Turns a drafter's folder into a student, and a student into a folder that `--drafter` loads."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from raydec.engine.startup.checkpoints import open_checkpoint
from raydec.engine.startup.drafter_kinds import read_learned_config
from raydec.engine.startup.drafter_kinds.learned import learned_cost
from raydec.engine.startup.resolved_config import ResolvedModel
from raydec.models.learned.config import ConfigJson, read_config_json
from raydec.models.learned.spec import EXTRAS_FILE, TRAINING_RECORD_KEY, TRAINING_RECORD_VERSION, TrainingRecord
from raydec.models.sharding import UNSHARDED
from raydec.models.weights.parameters import ParameterLoader
from raydec.models.weights.source import SINGLE_FILE, locate_model
from raydec.models.weights.weight_map import outer_weight_map
from raydec.training.example import Example
from raydec.training.students import Student, build_student
from raydec_kernels import load_kernels


class StudentFactory:
    """Makes students of the architecture that `folder`'s config.json describes, by default on the target's device."""

    def __init__(self, target: ResolvedModel, folder: Path, use_gpu: bool = True) -> None:
        source = locate_model(str(folder))
        specs = read_learned_config(source, target.spec)
        assert specs
        self.spec, self.learned = specs
        self.config = read_config_json(source)
        self.device = torch.device("cuda" if use_gpu and target.cache_config.on_gpu else "cpu")
        as_trained = replace(self.learned, training_record=TrainingRecord("", 0.0))
        self.cost = learned_cost(self.spec, as_trained, target.cache_config)
        self._target = target

    @cached_property
    def _embedding_and_head(self) -> tuple[Tensor, Tensor]:
        """These are all that training reads of the target's weights."""
        checkpoint = open_checkpoint(self._target)
        weight_map = outer_weight_map(checkpoint.spec, UNSHARDED, checkpoint.entries)
        parameters = ParameterLoader(checkpoint, weight_map, load_kernels("reference", threads=1))
        embedding = parameters.read_floats("embedding").to(self.device)
        lm_head = parameters.read_floats("head").to(self.device) if "head" in parameters else embedding
        return embedding, lm_head

    def blank(self) -> Student:
        """Returns a student with random weights, to load others into."""
        return build_student(self.spec, self.learned, *self._embedding_and_head)

    def load(self, drafter: str) -> tuple[Student, Tensor]:
        """Returns a finished drafter as a student, with the token ids that it drafts among."""
        student = self.blank()
        student.load_weights(read_weights(drafter))
        extras = locate_model(drafter).small_files() / EXTRAS_FILE
        vocabulary = load_file(extras)["vocabulary"] if extras.exists() else torch.arange(len(student.lm_head))
        return student, vocabulary.to(self.device)

    def start(self, examples: list[Example], drafter: str | None) -> Student:
        """Returns the student to train: a new one, or this drafter. Given the same examples, it is always the same."""
        torch.manual_seed(0)
        student = self.blank()
        student.fit_tap_scales(examples)
        if drafter:
            student.load_weights(read_weights(drafter))
        else:
            student.initialize(examples)
        return student


def read_weights(drafter: str) -> dict[str, Tensor]:
    return {name: tensor for path in locate_model(drafter).weight_files() for name, tensor in load_file(path).items()}


def save_drafter(
    folder: Path,
    config: ConfigJson,
    student: Student,
    extras: dict[str, Tensor],
    target_fingerprint: str,
    acceptance: list[float],
) -> None:
    """`extras` has the reduced "vocabulary", and may have a "confidence" head. `acceptance` is by draft position."""
    record = {"version": TRAINING_RECORD_VERSION, "target_fingerprint": target_fingerprint, "acceptance": acceptance}
    head_tensors, head_config = student.export_head(extras["vocabulary"])
    config = config | head_config
    save_file(student.export_weights() | head_tensors, folder / SINGLE_FILE, {"format": "pt"})
    save_file({name: tensor.cpu() for name, tensor in extras.items()}, folder / EXTRAS_FILE)
    (folder / "config.json").write_text(json.dumps(config | {TRAINING_RECORD_KEY: record}, indent=1) + "\n")
