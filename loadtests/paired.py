"""Compares speculation policies in one process, by interleaving the steps of one engine per policy.

A run through HTTP lasts seconds, in which a shared machine's speed can drift by more than the few percent being
measured. With interleaved steps, even a brief slowdown affects all policies equally. The engines share only their
weights, and their drafters run inline.
"""

import time
from dataclasses import replace

import torch

from raydec.bench.rounds import Measurement, RequestTiming
from raydec.bench.workloads import Chat
from raydec.core.request import EngineRequest
from raydec.core.routing.depth_cap import depth_cap
from raydec.core.sampling import SamplingParams
from raydec.core.settings import EngineSettings
from raydec.engine.engine import Engine
from raydec.engine.startup.build import build_engine
from raydec.engine.startup.drafters import build_drafter
from raydec.engine.startup.model_runner import build_kernels, build_runner
from raydec.engine.startup.resolve import resolve_config
from raydec.worker.executor import RankExecutor
from raydec.worker.model_runner import ModelRunner

_KV_CACHE_TOKENS = 4096  # per engine


class _TimedEngine:
    """One engine working through its requests, `streams` at a time, on a clock that counts only its own steps."""

    def __init__(self, engine: Engine, requests: list[EngineRequest], streams: int) -> None:
        self._engine = engine
        self._waiting = requests
        self._streams = streams
        self._now = 0.0
        self.timings: dict[str, RequestTiming] = {}
        self.num_output_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or self._engine.busy

    def step(self) -> None:
        scheduler = self._engine.scheduler
        while self._waiting and len(scheduler.running) + len(scheduler.waiting) < self._streams:
            request = self._waiting.pop(0)
            self._engine.add(request)
            self.timings[request.id] = RequestTiming(sent_at=self._now, prompt_tokens=len(request.prompt))
        start = time.perf_counter()
        updates = self._engine.step()
        self._now += time.perf_counter() - start
        for update in updates:
            self.timings[update.request_id] = self.timings[update.request_id].with_update(update, self._now)
            self.num_output_tokens += len(update.tokens)


class PairedEngines:
    """One engine for each entry of `depths`, which maps a contender's name to its `depth` setting."""

    def __init__(self, model: str, drafter: str, depths: dict[str, int | str]) -> None:
        torch.set_num_threads(1)
        settings = EngineSettings(model=model, drafter=drafter, kv_cache_tokens=_KV_CACHE_TOKENS)
        self._resolved, self._tokenizer = resolve_config(settings)
        kernels = build_kernels(self._resolved)
        decoder = build_runner(self._resolved, self._resolved.target, kernels).model
        self._settings: dict[str, EngineSettings] = {}
        self._engines: dict[str, Engine] = {}
        for name, depth in depths.items():
            resolved = replace(self._resolved, settings=replace(self._resolved.settings, depth=depth))
            executor = RankExecutor(ModelRunner(decoder, resolved.target.cache_config))
            self._settings[name] = resolved.settings
            self._engines[name] = build_engine(resolved, executor, build_drafter(resolved, kernels))

    def run(self, workload: str, chats: list[Chat], streams: int, max_tokens: int) -> list[Measurement]:
        """Measures every engine on the chats, after an untimed run that puts the prompts in its prefix cache."""
        prompts = [self._tokenizer.encode_chat(chat) for chat in chats]
        self._run_interleaved(prompts, streams, max_tokens=2)
        engines = self._run_interleaved(prompts, streams, max_tokens)
        return [Measurement(name, workload, streams, list(engine.timings.values())) for name, engine in engines.items()]

    def _run_interleaved(self, prompts: list[list[int]], streams: int, max_tokens: int) -> dict[str, _TimedEngine]:
        greedy = SamplingParams(temperature=0, max_tokens=max_tokens)
        limits = self._resolved.limits
        timed = {}
        for name, engine in self._engines.items():
            max_depth = depth_cap(self._settings[name], None, streams)
            requests = [
                EngineRequest(str(index), prompt, limits.resolve_sampling(prompt, greedy), max_depth)
                for index, prompt in enumerate(prompts)
            ]
            timed[name] = _TimedEngine(engine, requests, streams)
        # The engine that is furthest behind steps next, so that all of them produce a token at about the same time.
        while busy := [each for each in timed.values() if each.busy]:
            min(busy, key=lambda each: each.num_output_tokens).step()
        return timed
