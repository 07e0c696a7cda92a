"""Generates training examples: the engine answers prompts, and the target's hidden states are kept as in serving."""

from dataclasses import replace

from raydec.core.request import EngineRequest
from raydec.core.sampling import SamplingParams
from raydec.core.scheduling.sequence import Sequence
from raydec.engine.capture import capture
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.training.example import Example
from raydec.worker.executor import RankExecutor

_BF16_BYTES = 2
# What an example's file holds besides hidden states.
_INDEX_BYTES_PER_TOKEN = 16  # an int64 token id and an int64 anchor
_FILE_HEADER_BYTES = 512


class ExampleGenerator:
    """Answers prompts greedily, with up to `max_tokens` each, and captures `taps` and the final hidden state."""

    def __init__(self, resolved: ResolvedConfig, taps: tuple[int, ...], max_tokens: int) -> None:
        captured_taps = (*taps, len(resolved.target.spec.layers))
        self._resolved = replace(resolved, kept_taps=tuple(sorted(set(captured_taps))), captured_taps=captured_taps)
        self._engine = build_local_engine(self._resolved)
        self._engine.scheduler.on_end = self._capture
        self._max_tokens = max_tokens
        self._sampling = SamplingParams(max_tokens=max_tokens, temperature=0)
        self._prompt_lengths: dict[str, int] = {}  # of the unfinished requests, by id
        self._ended: list[tuple[int, Example]] = []

    @property
    def has_room(self) -> bool:
        return len(self._prompt_lengths) < self._engine.scheduler.max_running

    @property
    def busy(self) -> bool:
        return self._engine.busy

    def max_disk_bytes_with(self, prompt: list[int]) -> int:
        """The most disk space that the unfinished examples could take, together with one for `prompt`."""
        state_bytes = len(self._resolved.captured_taps) * self._resolved.target.spec.hidden_size * _BF16_BYTES
        return sum(
            (length + self._max_tokens) * (state_bytes + _INDEX_BYTES_PER_TOKEN) + _FILE_HEADER_BYTES
            for length in (len(prompt), *self._prompt_lengths.values())
        )

    def add(self, index: int, prompt: list[int]) -> None:
        """Starts answering a prompt. `step` returns its example under `index`."""
        sampling = self._resolved.limits.resolve_sampling(prompt, self._sampling)
        self._engine.add(EngineRequest(str(index), prompt, sampling, 0))
        self._prompt_lengths[str(index)] = len(prompt)

    def step(self, is_last: bool) -> list[tuple[int, Example]]:
        """Runs one engine step, and returns the examples that ended. The last step also returns unfinished answers."""
        self._ended = []
        self._engine.step()
        if is_last:
            for request_id in list(self._prompt_lengths):
                self._engine.cancel(request_id)
            while self._engine.busy:  # a pipeline still has steps in flight
                self._engine.step()
        return self._ended

    def _capture(self, sequence: Sequence) -> None:
        del self._prompt_lengths[sequence.id]
        if sequence.is_decoding:
            executor = self._engine.executor
            assert isinstance(executor, RankExecutor) and executor.runner.hidden_states
            captured = capture(self._resolved, executor.runner.hidden_states, sequence, range(len(sequence.tokens)))
            self._ended.append((int(sequence.id), Example.from_capture(captured)))
