"""Forced acceptance: what a drafter of a given acceptance length would buy, before one is trained.

An engine in this process answers each prompt once. A stand-in drafter then proposes that answer, spoilt at
the rate that gives the length. The target verifies as it always does, so its time and the experts that it
touches are real. No server has this drafter, so no request can turn it on.
"""

import random
import time
from dataclasses import replace

from raydec.bench.rounds import Contender, Sample
from raydec.bench.workloads import Chat
from raydec.core.errors import SetupError
from raydec.core.request import EngineRequest
from raydec.core.sampling import SamplingParams
from raydec.core.settings import EngineSettings
from raydec.core.speculation.gate import FixedGate
from raydec.core.speculation.proposal import MODELLED, DraftRequest, DraftResult, Proposal
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.resolve import resolve_config


def token_chance(acceptance_length: float, depth: int) -> float:
    """The chance p of each draft for which a step yields 1 + p + ... + p^depth tokens."""
    if not 1 <= acceptance_length <= depth + 1:
        raise SetupError(f"at depth {depth}, an acceptance length is from 1 to {depth + 1}, not {acceptance_length}")
    low, high = 0.0, 1.0
    for _ in range(40):
        chance = (low + high) / 2
        low, high = (chance, high) if sum(chance**i for i in range(depth + 1)) < acceptance_length else (low, chance)
    return low


class _Replay:
    def __init__(self, answers: dict[str, list[int]], chance: float, seconds: float) -> None:
        self._answers, self._chance, self._seconds = answers, chance, seconds
        self._random = random.Random(0)

    def propose(self, draft_requests: list[DraftRequest], timeout: float) -> DraftResult:
        time.sleep(self._seconds)
        proposals = []
        for draft_request in draft_requests:
            answer = self._answers[draft_request.request_id]
            tokens = answer[len(draft_request.tokens) - draft_request.prompt_length :][: draft_request.depth]
            for place, token in enumerate(tokens):
                if self._random.random() >= self._chance:  # a word from the same text wakes likely experts
                    tokens[place] = self._random.choice([t for t in answer if t != token] or [int(not token)])
            proposals.append(
                Proposal(
                    draft_request.request_id, len(draft_request.tokens), MODELLED, tokens, [self._chance] * len(tokens)
                )
            )
        return DraftResult(proposals)

    def release(self, request_id: str) -> None:
        pass


class _Bench:
    """One engine, which every forced contender shares."""

    def __init__(self, settings: EngineSettings, depth: int, draft_seconds: float) -> None:
        self._resolved, self._tokenizer = resolve_config(replace(settings, drafter="none", prefix_cache=False))
        self._engine = build_local_engine(self._resolved)
        self._depth, self._draft_seconds = depth, draft_seconds
        self._known: tuple[object, dict[str, list[int]]] = (None, {})

    def run(self, chats: list[Chat], streams: int, max_tokens: int, chance: float | None) -> list[Sample]:
        if chance is not None and self._known[0] != (chats, max_tokens):
            self.run(chats, streams, max_tokens, None)
        engine = self._engine
        engine.gate = FixedGate(0 if chance is None else self._depth)
        engine.drafter = None if chance is None else _Replay(self._known[1], chance, self._draft_seconds)
        waiting = [self._request(str(index), chat, max_tokens) for index, chat in enumerate(chats)]
        answers: dict[str, list[int]] = {request.id: [] for request in waiting}
        samples: dict[str, Sample] = {}
        while waiting or engine.busy:
            while waiting and len(engine.scheduler.running) + len(engine.scheduler.waiting) < streams:
                engine.add(request := waiting.pop(0))
                samples[request.id] = Sample(time.perf_counter(), 0, 0, len(request.prompt), 0, 0)
            for update in engine.step():
                answers[update.request_id] += update.tokens
                samples[update.request_id] = samples[update.request_id].extended(update, time.perf_counter())
        self._known = (chats, max_tokens), answers
        return list(samples.values())

    def _request(self, name: str, chat: Chat, max_tokens: int) -> EngineRequest:
        prompt, greedy = self._tokenizer.encode_chat(chat), SamplingParams(temperature=0, max_tokens=max_tokens)
        return EngineRequest(name, prompt, self._resolved.limits.resolve_sampling(prompt, greedy))


class _Forced:
    def __init__(self, name: str, bench: _Bench, chance: float | None) -> None:
        self.name, self._bench, self._chance = name, bench, chance

    def run(self, chats: list[Chat], streams: int, max_tokens: int) -> list[Sample]:
        return self._bench.run(chats, streams, max_tokens, self._chance)


def forced_contenders(settings: EngineSettings, lengths: list[float], depth: int, draft_ms: float) -> list[Contender]:
    """Plain decoding, then one for each acceptance length."""
    chances = {"plain": None} | {f"forced {length:g}": token_chance(length, depth) for length in lengths}
    bench = _Bench(settings, depth, draft_ms / 1000)
    return [_Forced(name, bench, chance) for name, chance in chances.items()]
