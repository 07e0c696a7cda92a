"""The folder that a run keeps its examples and its progress in. Every file appears whole or not at all."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from raydec.models.weights.source import read_json

_HELD_OUT_EVERY, _HELD_OUT_UNTIL = 24, 1440


class Example(NamedTuple):
    tokens: Tensor  # [L] a prompt and its answer
    states: Tensor  # [L - 1, taps, H] the drafter's taps, then the final state
    anchors: Tensor  # the positions that a model would draft from when serving


def is_held_out(index: int) -> bool:
    """They come in pairs: one to fit the confidence head, and one to judge by."""
    return index % _HELD_OUT_EVERY < 2 and index < _HELD_OUT_UNTIL


def write_whole(path: Path, write: Callable[[Path], Any]) -> None:
    write(partial := path.with_suffix(".partial"))
    partial.replace(path)


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder, self._examples = folder, folder / "examples"
        self.drafter, self._checkpoint = folder / "drafter", folder / "checkpoint.pt"

    def create(self) -> None:
        for folder in (self._examples, self.drafter):
            folder.mkdir(parents=True, exist_ok=True)

    def notes(self) -> dict[str, Any]:
        return read_json(path) if (path := self.folder / "run.json").exists() else {}

    def note(self, **values: Any) -> None:
        text = json.dumps(self.notes() | values)
        write_whole(self.folder / "run.json", lambda path: path.write_text(text))

    def indices(self) -> list[int]:
        return sorted(int(path.stem) for path in self._examples.glob("*.safetensors"))

    def bytes_of(self, index: int) -> int:
        return self._path(index).stat().st_size

    def _path(self, index: int) -> Path:
        return self._examples / f"{index}.safetensors"

    def save(self, index: int, example: Example) -> None:
        write_whole(self._path(index), lambda path: save_file(example._asdict(), path))

    def load(self, index: int, device: torch.device) -> Example:
        return Example(**load_file(self._path(index), str(device)))

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        write_whole(self._checkpoint, lambda path: torch.save(state, path))

    def load_checkpoint(self, device: torch.device) -> dict[str, Any]:
        return torch.load(self._checkpoint, device, weights_only=True) if self._checkpoint.exists() else {}
