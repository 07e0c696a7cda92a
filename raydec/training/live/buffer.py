"""The trainer's replay buffer: the latest captured requests, on disk, within limits of size and age."""

import random
import time
from collections.abc import Iterator
from contextlib import suppress

import torch
from safetensors import SafetensorError
from torch import Tensor

from raydec.training.example import Example
from raydec.training.live.folder import LearningFolder
from raydec.training.live.request_file import (
    SUFFIX,
    ServingState,
    is_held_out,
    made_at,
    read_request,
    read_serving_state,
)

MAX_AGE_SECONDS = 7 * 24 * 3600
_MAX_FILES = 20_000
_ABANDONED_SECONDS = 600  # a partial file of this age was left by a replica that died
_MAX_TAKEN_AT_ONCE = 32  # so that a busy fleet fills the inbox, and stops writing what would never be trained on

# Each draw of a request divides its chance of another by this. New requests then get most of the draws, so the drafter
# follows a change of subject, and none is drawn so often that it is memorised.
_REDRAW_PENALTY = 3.0
_DRAWS_BEFORE_RESTART = 3  # assumed for a request that was stored before this trainer started
_TOKEN_COUNT_DECAY = 0.9995  # per request

_UNREADABLE = (OSError, SafetensorError, KeyError, TypeError, ValueError)


class ReplayBuffer:
    """Every worker reads the buffer, and only the first one calls `take_new`."""

    def __init__(self, folder: LearningFolder, max_bytes: float, vocab_size: int, device: torch.device) -> None:
        self.training: list[str] = []  # file names, oldest first
        self.held_out: list[str] = []
        self.token_counts = torch.zeros(vocab_size, device=device)  # in the training requests that have been read
        self._folder = folder
        self._max_bytes = max_bytes
        self._device = device
        self._sizes: dict[str, int] = {}
        self._anchors: dict[str, Tensor] = {}  # which are slow to find
        self._rng = random.Random()
        self._num_draws: dict[str, int] = {}  # by name
        self.refresh()
        self._num_draws = dict.fromkeys(self.training, _DRAWS_BEFORE_RESTART)

    def refresh(self) -> None:
        names = sorted(path.name for path in self._folder.examples.glob(f"[0-9]*-*{SUFFIX}"))
        self.training = [name for name in names if not is_held_out(name)]
        self.held_out = [name for name in names if is_held_out(name)]
        self._anchors = {name: self._anchors[name] for name in names if name in self._anchors}
        self._num_draws = {name: self._num_draws.get(name, 0) for name in self.training}

    def take_new(self) -> list[ServingState]:
        """Moves requests from the inbox, and deletes the oldest to make room. Returns the new ones' serving states."""
        states = []
        for path in sorted(self._folder.inbox.glob("[0-9]*-*"))[:_MAX_TAKEN_AT_ONCE]:
            if path.suffix != SUFFIX:
                if time.time() - made_at(path.name) > _ABANDONED_SECONDS:
                    path.unlink(missing_ok=True)
                continue
            try:
                states.append(read_serving_state(path))
                path.replace(self._folder.examples / path.name)
            except _UNREADABLE:
                path.unlink(missing_ok=True)
        if states:
            self.refresh()
        self._evict()
        return states

    def _evict(self) -> None:
        names = sorted(self.training + self.held_out)
        self._sizes = {name: self._sizes.get(name) or self._size_on_disk(name) for name in names}
        num_bytes = sum(self._sizes.values())
        for index, name in enumerate(names):
            is_expired = time.time() - made_at(name) > MAX_AGE_SECONDS
            if not is_expired and num_bytes <= self._max_bytes and len(names) - index <= _MAX_FILES:
                break
            num_bytes -= self._sizes[name]
            self._delete(name)

    def _size_on_disk(self, name: str) -> int:
        with suppress(FileNotFoundError):
            return (self._folder.examples / name).stat().st_size
        return 0

    def _delete(self, name: str) -> None:
        (self._folder.examples / name).unlink(missing_ok=True)
        with suppress(ValueError):  # it may have expired since the caller chose it
            (self.held_out if is_held_out(name) else self.training).remove(name)

    def load(self, name: str) -> Example | None:
        """Returns None for a request that has gone, is damaged or has nothing to learn from, and deletes it."""
        try:
            captured = read_request(self._folder.examples / name)
        except _UNREADABLE:
            self._delete(name)
            return None
        if name in self._anchors:
            return Example(torch.tensor(captured.tokens), captured.states, self._anchors[name]).to(self._device)
        example = Example.from_capture(captured).to(self._device)
        if not len(example.anchors) or not example.states.isfinite().all():
            self._delete(name)
            return None
        self._anchors[name] = example.anchors
        if not is_held_out(name):
            self.token_counts.mul_(_TOKEN_COUNT_DECAY).add_(example.token_counts(len(self.token_counts)))
        return example

    def draws(self) -> Iterator[Example | None]:
        """Yields random training examples without end, or None while there are none."""
        while True:
            yield self.load(self._draw_name()) if self.training else None

    def _draw_name(self) -> str:
        counts = [self._num_draws[name] for name in self.training]
        fewest = min(counts)
        (name,) = self._rng.choices(self.training, [_REDRAW_PENALTY ** (fewest - count) for count in counts])
        self._num_draws[name] += 1
        return name
