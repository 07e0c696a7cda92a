"""Answers prompts with the engine, and keeps the states that its taps give, as serving does."""

from collections.abc import Iterator

import torch

from raydec.core.request import EngineRequest
from raydec.core.sampling import SamplingParams
from raydec.drafters.draft_sampler import LONG_MATCH
from raydec.drafters.suffix_index import SuffixIndex
from raydec.engine.startup.build import build_engine, build_runner
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.models.capacity import PAGE_SIZE
from raydec.training.workspace import Example
from raydec.worker.executor import RankExecutor
from raydec.worker.hidden_states import HiddenStateStore, ProjectedStates, slots_of
from raydec.worker.shared_table import SharedTable
from raydec_kernels import Kernels


def _anchors(tokens: list[int], prompt_length: int) -> list[int]:
    """Where a long match would be copied, the model is never asked."""
    index, known, anchors = SuffixIndex(), tokens[:prompt_length], []
    for position in range(prompt_length, len(tokens) - 1):
        known.append(tokens[position])
        index.extend(known)
        anchors += [position] * (index.copy(known, 1).matched < LONG_MATCH)
    return anchors


class Capture:
    def __init__(self, resolved: ResolvedConfig, kernels: Kernels, taps: tuple[int, ...], max_tokens: int) -> None:
        spec, self._limits = resolved.target.spec, resolved.limits
        wanted = (*taps, len(spec.layers))
        tapped = tuple(sorted(set(wanted)))
        runner = build_runner(resolved, resolved.target, kernels, taps=tapped)
        height, picks = runner.cache_config.pages * PAGE_SIZE, [*map(tapped.index, wanted)]
        table = SharedTable(height, len(wanted) * spec.hidden_size, torch.bfloat16, torch.device("cpu"))
        runner.hidden_states = HiddenStateStore(
            {"": ProjectedStates(lambda rows: rows[:, picks].flatten(1), table)}, kernels.device
        )
        self._rows = table.rows.view(height, len(wanted), -1)
        self._engine = build_engine(resolved, RankExecutor(runner), None, runner.cache_config.pages)
        self._sampling = SamplingParams(max_tokens=max_tokens, temperature=0)
        self._open: dict[str, tuple[list[int], int]] = {}

    @property
    def has_room(self) -> bool:
        return len(self._open) < self._engine.scheduler.max_running

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def bytes_with(self, prompt: list[int]) -> int:
        """The most that the unfinished examples and one more will take on disk."""
        lengths = [len(prompt), *(length for _, length in self._open.values())]
        return sum(
            (length + (self._sampling.max_tokens or 0)) * (self._rows[0].nbytes + 16) + 512 for length in lengths
        )

    def add(self, index: int, prompt: list[int]) -> None:
        self._engine.add(EngineRequest(str(index), prompt, self._limits.resolve_sampling(prompt, self._sampling), 0))
        self._open[str(index)] = list(prompt), len(prompt)

    def step(self, last: bool) -> Iterator[tuple[int, Example]]:
        """Yields the examples that have ended. After the `last` step, all count as ended."""
        updates = self._engine.step()
        assert self._engine.last_step
        pages = {segment.request_id: segment.pages for segment in self._engine.last_step.plan.segments}
        for update in updates:
            tokens, prompt_length = self._open[update.request_id]
            tokens += update.tokens
            if update.finish_reason or last:  # its pages keep their states until the next step
                del self._open[update.request_id]
                self._engine.executor.publish_states()
                states = self._rows[slots_of(pages[update.request_id], range(len(tokens) - 1))]
                anchors = torch.tensor(_anchors(tokens, prompt_length), dtype=torch.int64)
                yield int(update.request_id), Example(torch.tensor(tokens), states, anchors)
