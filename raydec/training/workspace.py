"""A training job's working folder, from which an interrupted job resumes. Every file is written atomically.

run.json                progress: the job's digest, the seconds spent, and whether and when answering ended
examples/N.safetensors  the `Example` for prompt N
checkpoint.pt           the student, the optimizer and the learning curve
drafter/                the drafter's folder, which is moved to `--out` once it is complete
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file

from raydec.models.weights.source import read_json
from raydec.training.example import Example

# Of every so many prompts, the first two are held out, until there are enough.
_HOLD_OUT_EVERY = 24
_HOLD_OUT_BEFORE_INDEX = 1440


class DataSplit(NamedTuple):
    """The indices of the examples for each purpose."""

    training: list[int]
    calibration: list[int]  # held out, for fitting the confidence head
    test: list[int]  # held out, for the figures in the report


def _is_held_out(index: int) -> bool:
    return index % _HOLD_OUT_EVERY < 2 and index < _HOLD_OUT_BEFORE_INDEX


def split_examples(indices: list[int]) -> DataSplit:
    training = [index for index in indices if not _is_held_out(index)]
    held_out = [index for index in indices if _is_held_out(index)]
    return DataSplit(training, calibration=held_out[::2], test=held_out[1::2])


def write_atomically(path: Path, write: Callable[[Path], Any]) -> None:
    """Has `write` fill a temporary file, and renames it to `path`, so that a kill never leaves part of a file."""
    temporary = path.with_suffix(".partial")
    write(temporary)
    temporary.replace(path)


class Workspace:
    """Reads and writes the files in one working folder."""

    def __init__(self, folder: Path) -> None:
        self.drafter_folder = folder / "drafter"
        self._examples_folder = folder / "examples"
        self._progress_path = folder / "run.json"
        self._checkpoint_path = folder / "checkpoint.pt"

    def create(self) -> None:
        for folder in (self._examples_folder, self.drafter_folder):
            folder.mkdir(parents=True, exist_ok=True)

    def read_progress(self) -> dict[str, Any]:
        return read_json(self._progress_path) if self._progress_path.exists() else {}

    def update_progress(self, **values: Any) -> None:
        text = json.dumps(self.read_progress() | values)
        write_atomically(self._progress_path, lambda path: path.write_text(text))

    def example_indices(self) -> list[int]:
        return sorted(int(path.stem) for path in self._examples_folder.glob("*.safetensors"))

    def example_bytes(self, index: int) -> int:
        return self._example_path(index).stat().st_size

    def save_example(self, index: int, example: Example) -> None:
        write_atomically(self._example_path(index), lambda path: save_file(example._asdict(), path))

    def load_example(self, index: int, device: torch.device) -> Example:
        return Example(**load_file(self._example_path(index), str(device)))

    def _example_path(self, index: int) -> Path:
        return self._examples_folder / f"{index}.safetensors"

    def save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        write_atomically(self._checkpoint_path, lambda path: torch.save(checkpoint, path))

    def load_checkpoint(self, device: torch.device) -> dict[str, Any]:
        """Returns an empty dict if no checkpoint has been saved."""
        if not self._checkpoint_path.exists():
            return {}
        return torch.load(self._checkpoint_path, device, weights_only=True)
