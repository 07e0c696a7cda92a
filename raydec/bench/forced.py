"""Forced acceptance: measures what a drafter with a given acceptance length would gain, before one is trained.

An engine in this process first completes each prompt without speculation. A fake drafter then proposes that same
output, with tokens corrupted at the rate that gives the acceptance length. The target verifies as it always does,
so its step times and active experts are real. No server has this drafter, so no request can turn it on.
"""

import random
import time
from dataclasses import replace

from raydec.bench.rounds import Contender, RequestTiming
from raydec.bench.workloads import Chat
from raydec.core.errors import SetupError
from raydec.core.request import EngineRequest
from raydec.core.sampling import SamplingParams
from raydec.core.settings import EngineSettings
from raydec.core.speculation.gate import FixedGate
from raydec.core.speculation.proposal import MODELLED, DraftRequest, DraftResult, Proposal
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.resolve import resolve_config

_BISECTION_STEPS = 40


def acceptance_probability(acceptance_length: float, depth: int) -> float:
    """Solves 1 + p + ... + p^depth = acceptance_length for p, the probability that a draft token is accepted."""
    if not 1 <= acceptance_length <= depth + 1:
        raise SetupError(f"at depth {depth}, an acceptance length is from 1 to {depth + 1}, not {acceptance_length}")
    low = 0.0
    high = 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if sum(middle**position for position in range(depth + 1)) < acceptance_length:
            low = middle
        else:
            high = middle
    return low


class _ReplayDrafter:
    """Proposes each request's known output, and leaves each token correct with the given probability."""

    def __init__(self, outputs: dict[str, list[int]], probability: float, draft_seconds: float) -> None:
        self._outputs = outputs
        self._probability = probability
        self._draft_seconds = draft_seconds
        self._rng = random.Random(0)

    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        time.sleep(self._draft_seconds)
        return DraftResult([self._proposal(draft_request) for draft_request in draft_requests])

    def release(self, request_id: str) -> None:
        pass

    def _proposal(self, draft_request: DraftRequest) -> Proposal:
        output = self._outputs[draft_request.request_id]
        start = len(draft_request.tokens) - draft_request.prompt_length
        tokens = [
            token if self._rng.random() < self._probability else self._wrong_token(token, output)
            for token in output[start : start + draft_request.depth]
        ]
        return Proposal(
            request_id=draft_request.request_id,
            sequence_length=len(draft_request.tokens),
            source=MODELLED,
            tokens=tokens,
            confidences=[self._probability] * len(tokens),
        )

    def _wrong_token(self, correct: int, output: list[int]) -> int:
        """Picks another token of the same output, so that it activates experts as a plausible token would."""
        any_other_token = 1 if correct == 0 else 0
        return self._rng.choice([token for token in output if token != correct] or [any_other_token])


class _SharedEngine:
    """The engine that all forced contenders run on. It remembers the last run's outputs, for the drafter to replay."""

    def __init__(self, settings: EngineSettings, depth: int, draft_seconds: float) -> None:
        self._resolved, self._tokenizer = resolve_config(replace(settings, drafter="none", prefix_cache=False))
        self._engine = build_local_engine(self._resolved)
        self._depth = depth
        self._draft_seconds = draft_seconds
        self._last_inputs: tuple[list[Chat], int] | None = None  # the chats and max_tokens
        self._last_outputs: dict[str, list[int]] = {}  # by request id

    def run(self, chats: list[Chat], streams: int, max_tokens: int, probability: float | None) -> list[RequestTiming]:
        """Completes the chats with this acceptance probability, or without speculation if it is None."""
        if probability is not None and self._last_inputs != (chats, max_tokens):
            self.run(chats, streams, max_tokens, probability=None)  # to learn the outputs
        engine = self._engine
        if probability is None:
            engine.gate = FixedGate(0)
            engine.drafter = None
        else:
            engine.gate = FixedGate(self._depth)
            engine.drafter = _ReplayDrafter(self._last_outputs, probability, self._draft_seconds)

        waiting = [self._request(str(index), chat, max_tokens) for index, chat in enumerate(chats)]
        outputs: dict[str, list[int]] = {request.id: [] for request in waiting}
        timings: dict[str, RequestTiming] = {}
        while waiting or engine.busy:
            while waiting and len(engine.scheduler.running) + len(engine.scheduler.waiting) < streams:
                request = waiting.pop(0)
                engine.add(request)
                timings[request.id] = RequestTiming(sent_at=time.perf_counter(), prompt_tokens=len(request.prompt))
            for update in engine.step():
                outputs[update.request_id] += update.tokens
                timings[update.request_id] = timings[update.request_id].with_update(update, time.perf_counter())
        self._last_inputs = (chats, max_tokens)
        self._last_outputs = outputs
        return list(timings.values())

    def _request(self, request_id: str, chat: Chat, max_tokens: int) -> EngineRequest:
        prompt = self._tokenizer.encode_chat(chat)
        greedy = SamplingParams(temperature=0, max_tokens=max_tokens)
        return EngineRequest(request_id, prompt, self._resolved.limits.resolve_sampling(prompt, greedy))


class _ForcedContender:
    def __init__(self, name: str, engine: _SharedEngine, probability: float | None) -> None:
        self.name = name
        self._engine = engine
        self._probability = probability

    def run(self, chats: list[Chat], streams: int, max_tokens: int) -> list[RequestTiming]:
        return self._engine.run(chats, streams, max_tokens, self._probability)


def forced_contenders(
    settings: EngineSettings, acceptance_lengths: list[float], depth: int, draft_ms: float
) -> list[Contender]:
    """Loads the model, and returns a contender without speculation, followed by one per acceptance length."""
    probabilities: dict[str, float | None] = {"plain": None}
    for length in acceptance_lengths:
        probabilities[f"forced {length:g}"] = acceptance_probability(length, depth)
    engine = _SharedEngine(settings, depth, draft_ms / 1000)
    return [_ForcedContender(name, engine, probability) for name, probability in probabilities.items()]
