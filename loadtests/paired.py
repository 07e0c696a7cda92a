"""Compares gates inside one process, a step each in turn, so that even a brief noisy neighbour slows all alike.

Turns through HTTP last seconds, and a shared machine's speed drifts by more than the few percent at stake.
The engines share weights and nothing else. Their drafters are inline.
"""

import time
from dataclasses import replace

import torch

from raydec.bench.rounds import Sample, Turn
from raydec.bench.workloads import Chat
from raydec.core.request import EngineRequest
from raydec.core.routing.depth_cap import depth_cap
from raydec.core.sampling import SamplingParams
from raydec.core.settings import EngineSettings
from raydec.engine.engine import Engine
from raydec.engine.startup.build import build_drafter, build_engine, build_kernels, build_runner
from raydec.engine.startup.resolve import resolve_config
from raydec.worker.executor import RankExecutor
from raydec.worker.model_runner import ModelRunner


class _Run:
    """One engine working through requests, on a clock that counts only its own steps."""

    def __init__(self, engine: Engine, requests: list[EngineRequest], streams: int) -> None:
        self._engine, self._waiting, self._streams = engine, requests, streams
        self.samples: dict[str, Sample] = {}
        self.now, self.tokens = 0.0, 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or self._engine.busy

    def step(self) -> None:
        scheduler = self._engine.scheduler
        while self._waiting and len(scheduler.running) + len(scheduler.waiting) < self._streams:
            self._engine.add(request := self._waiting.pop(0))
            self.samples[request.id] = Sample(self.now, 0, 0, len(request.prompt), 0, 0)
        began = time.perf_counter()
        updates = self._engine.step()
        self.now += time.perf_counter() - began
        for update in updates:
            self.samples[update.request_id] = self.samples[update.request_id].extended(update, self.now)
            self.tokens += len(update.tokens)


class Paired:
    def __init__(self, model: str, drafter: str, depths: dict[str, int | str]) -> None:
        torch.set_num_threads(1)
        self._resolved, self._tokenizer = resolve_config(
            EngineSettings(model=model, drafter=drafter, kv_cache_tokens=4096)
        )
        kernels = build_kernels(self._resolved)
        decoder = build_runner(self._resolved, self._resolved.target, kernels).model
        self._engines = {}
        for name, depth in depths.items():
            resolved = replace(self._resolved, settings=replace(self._resolved.settings, depth=depth))
            executor = RankExecutor(ModelRunner(decoder, resolved.target.cache_config))
            self._engines[name] = (
                resolved.settings,
                build_engine(resolved, executor, build_drafter(resolved, kernels)),
            )

    def run(self, workload: str, chats: list[Chat], streams: int, max_tokens: int) -> list[Turn]:
        """The prompts are prefilled first."""
        prompts = [self._tokenizer.encode_chat(chat) for chat in chats]
        for length in (2, max_tokens):
            runs, greedy = {}, SamplingParams(temperature=0, max_tokens=length)
            for name, (settings, engine) in self._engines.items():
                requests = [
                    EngineRequest(
                        str(index),
                        prompt,
                        self._resolved.limits.resolve_sampling(prompt, greedy),
                        depth_cap(settings, None, streams),
                    )
                    for index, prompt in enumerate(prompts)
                ]
                runs[name] = _Run(engine, requests, streams)
            while busy := [run for run in runs.values() if run.busy]:
                min(busy, key=lambda run: run.tokens).step()
        return [Turn(name, workload, streams, list(run.samples.values())) for name, run in runs.items()]
