"""A replica's part in learning: it hands finished requests to the trainer, and never waits for it or for the disk."""

import queue
import threading
from collections import Counter
from contextlib import suppress

from raydec.core.request import DEFAULT_DRAFTER
from raydec.core.scheduling.sequence import Sequence
from raydec.core.settings import ServeSettings
from raydec.core.speculation.adaptive_gate import AdaptiveGate
from raydec.core.speculation.cost_model import BatchShape
from raydec.engine.capture import CapturedRequest, capture
from raydec.engine.engine import Engine
from raydec.engine.startup.checkpoints import open_checkpoint
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.telemetry.logs import log
from raydec.training.drafter_config import live_config
from raydec.training.live.folder import BusySignal, LearningFolder
from raydec.training.live.request_file import ServingState, write_request
from raydec.worker.hidden_states import HiddenStateStore

INBOX_SHARE = 0.2  # of `learn_disk_gb`; the replay buffer has the rest
_MAX_INBOX_FILES = 256  # so that it is quick to measure
_MAX_UNWRITTEN = 8  # captured requests in memory
_MIN_ANSWER_TOKENS = 4
# Of a long request, only the end of the prompt and the start of the answer are kept.
_MAX_PROMPT_TOKENS = 512
_MAX_ANSWER_TOKENS = 1024
_TIMED_DEPTH = 8


def check_learning(resolved: ResolvedConfig) -> None:
    """Raises `SetupError` if the drafter or the folder doesn't suit `learn`. A disk's fault costs only learning."""
    assert isinstance(resolved.settings, ServeSettings) and resolved.settings.learn
    live_config(resolved)
    folder = LearningFolder(resolved.settings.learn)
    try:
        folder.claim(open_checkpoint(resolved.target).fingerprint(), resolved.captured_taps)
    except OSError as error:
        log("capture_failed", "warning", folder=str(folder.path), cause=error.strerror)


class Recorder:
    """Captures the requests that end in an engine. A thread writes them, and drops those that the inbox can't take."""

    def __init__(self, resolved: ResolvedConfig, engine: Engine, store: HiddenStateStore) -> None:
        settings = resolved.settings
        assert isinstance(settings, ServeSettings) and settings.learn
        self.outcomes = Counter(captured=0, dropped=0)
        self._resolved = resolved
        self._engine = engine
        self._store = store
        self._folder = LearningFolder(settings.learn)
        self._max_inbox_bytes = INBOX_SHARE * settings.learn_disk_gb * 1e9
        self._unwritten: queue.Queue[tuple[CapturedRequest, ServingState, str]] = queue.Queue(_MAX_UNWRITTEN)
        self._busy = None
        if not settings.learn_workers:
            with suppress(OSError):  # `check_learning` has reported it
                self._busy = BusySignal(self._folder)
        engine.scheduler.on_end = self._capture
        threading.Thread(target=self._write_forever, name="raydec-recorder", daemon=True).start()

    def signal_busy(self, busy: bool) -> None:
        """Holds off a trainer that shares this machine's cores."""
        if self._busy:
            self._busy.set(busy)

    def _capture(self, sequence: Sequence) -> None:
        prompt_length = len(sequence.request.prompt)
        has_answer = sequence.is_decoding and len(sequence.tokens) >= prompt_length + _MIN_ANSWER_TOKENS
        if not (sequence.request.learn and has_answer):
            return
        if self._unwritten.full():
            self.outcomes["dropped"] += 1
            return
        end = min(len(sequence.tokens), prompt_length + _MAX_ANSWER_TOKENS)
        captured = capture(
            self._resolved, self._store, sequence, range(max(prompt_length - _MAX_PROMPT_TOKENS, 0), end)
        )
        location = self._engine.loaded_drafters[DEFAULT_DRAFTER].location
        self._unwritten.put_nowait((captured, self._serving_state(sequence), location))

    def _serving_state(self, sequence: Sequence) -> ServingState:
        gate = self._engine.gate
        health = self._engine.health
        assert isinstance(gate, AdaptiveGate) and health
        alone = BatchShape.without_drafts([sequence])
        shapes = (alone.with_drafts(depth, depth * alone.context_tokens) for depth in range(_TIMED_DEPTH + 1))
        model = gate.model_drafters.get(DEFAULT_DRAFTER)
        return ServingState(
            step_seconds=[gate.step_cost.predict(shape) for shape in shapes],
            draft_seconds=[model.cost.round_seconds(1, depth) for depth in range(1, _TIMED_DEPTH + 1)]
            if model
            else None,
            version=None,
            gain=gate.speedups.read().get(DEFAULT_DRAFTER),
            acceptance=health.acceptance.get(DEFAULT_DRAFTER),
        )

    def _write_forever(self) -> None:
        is_failing = False
        while True:
            captured, state, location = self._unwritten.get()
            outcome = "dropped"
            try:
                if self._inbox_has_room(captured.states.nbytes):
                    write_request(
                        self._folder.inbox, captured, state._replace(version=self._folder.version_at(location))
                    )
                    outcome = "captured"
                    is_failing = False
            except OSError as error:
                if not is_failing:
                    log("capture_failed", "warning", folder=str(self._folder.path), cause=error.strerror)
                is_failing = True
            self.outcomes[outcome] += 1
            self._unwritten.task_done()

    def _inbox_has_room(self, num_bytes: int) -> bool:
        files = list(self._folder.inbox.iterdir())
        if len(files) >= _MAX_INBOX_FILES:
            return False
        for file in files:
            with suppress(FileNotFoundError):  # the trainer has just taken it
                num_bytes += file.stat().st_size
        return num_bytes <= self._max_inbox_bytes
