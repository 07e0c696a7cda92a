"""Promise 1, graphs against eager steps, and the time of whole steps, on a slice of a frontier model."""

import random
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from raydec.core.request import EngineRequest
from raydec.core.sampling import SamplingParams
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.state_slots import StateSlotPool
from raydec.core.scheduling.step_plan import SamplingInput, Segment, StepPlan
from raydec.core.speculation.gate import FixedGate
from raydec.drafters.ngram import NgramDrafter
from raydec.engine.engine import Engine
from raydec.models.capacity import PAGE_SIZE, CacheConfig, pages_for
from raydec.models.decoder import Decoder
from raydec.models.sharding import Shard
from raydec.selftest.clock import seconds_of, synchronize
from raydec.selftest.findings import Check, Figures
from raydec.selftest.generated import generated_decoder
from raydec.selftest.kernel_checks import open_kernels
from raydec.selftest.shapes import SHAPES, TP, at_full_depth, toy
from raydec.worker.cuda_graphs import cuda_graphs
from raydec.worker.executor import RankExecutor
from raydec.worker.gpu_model_runner import GpuModelRunner
from raydec.worker.model_runner import ModelRunner

_LENGTH = 16384
_CAPACITY = CacheConfig(pages=pages_for(_LENGTH), streams=4, snapshots=2)
_MOST_HOST_SHARE = 0.1
_GREEDY = SamplingParams(temperature=0, seed=0)


def _tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(1000), k=count)


def _runner(decoder: Decoder, graphs: bool = True) -> ModelRunner:
    if not decoder.kernels.name.startswith("gpu"):
        return ModelRunner(decoder, _CAPACITY)
    return GpuModelRunner(
        decoder, _CAPACITY, _LENGTH, cuda_graphs() if graphs and decoder.kernels.device.type == "cuda" else None
    )


def _engine(runner: ModelRunner, depth: int, streams: int, chunk: int) -> Engine:
    slots = StateSlotPool(_CAPACITY.streams, _CAPACITY.snapshots) if runner.model.spec.stateful else None
    scheduler = Scheduler(PagePool(_CAPACITY.pages, PAGE_SIZE, bool(depth), slots), chunk, streams)
    return Engine(scheduler, RankExecutor(runner), FixedGate(depth), NgramDrafter())


def _answers(runner: ModelRunner, depth: int, streams: int, chunk: int) -> tuple[dict[str, list[object]], int, int]:
    """Each request's tokens and logprobs, and the drafts verified and accepted."""
    engine = _engine(runner, depth, streams, chunk)
    few = dict.fromkeys(range(3), 12.0)  # so that there is text to copy
    sampling = SamplingParams(max_tokens=24, seed=1, logprobs=1, logit_bias=few)
    for index, length in enumerate((1, 150, 40, 150, 170)):
        engine.add(EngineRequest(str(index), _tokens(length), replace(sampling, temperature=index % 2), depth))
    answers, drafted, accepted = dict[str, list[object]](), 0, 0
    while engine.busy:
        for update in engine.step():
            answers.setdefault(update.request_id, []).extend(zip(update.tokens, update.logprobs, strict=True))
            drafted, accepted = drafted + update.speculation.drafted, accepted + update.speculation.accepted
    return answers, drafted, accepted


def _same_tokens(decoder: Decoder) -> Figures:
    plain, (speculated, drafted, accepted) = (
        _answers(_runner(decoder, graphs=False), 0, 1, 512)[0],
        _answers(_runner(decoder), 5, 4, 37),
    )
    if speculated != plain:
        raise AssertionError("answers changed with speculation, neighbours, chunks, cache hits and graphs")
    if not 0 < accepted < drafted:
        raise AssertionError(f"{accepted} of {drafted} drafts were accepted, which shows nothing")
    return {"drafted": drafted, "accepted": accepted}


def _replay(decoder: Decoder) -> Figures:
    """Both mixes pad to 10 tokens, so the first is captured and the rest replay it."""
    eager, graphs, done = _runner(decoder, graphs=False), _runner(decoder), 0
    for count in (10, 9, 10, 9):
        segments = [Segment("a", _tokens(count, done), done, [0, 1, 2], count)]
        (ours, _), (theirs, _), done = graphs.run(segments), eager.run(segments), done + count
        if ours is None or theirs is None or not torch.equal(ours, theirs):
            raise AssertionError(f"a step of {count} tokens from a graph differs from the eager one")
    return {}


def _steps(decoder: Decoder) -> Figures:
    runner, device, figures = _runner(decoder), decoder.kernels.device, Figures()
    length, pages = _LENGTH - 512 if device.type == "cuda" else 1024, list(range(_CAPACITY.pages))
    runner.run([Segment("a", _tokens(512), 0, pages[:32], 1)])  # which compiles
    synchronize(device)
    began = time.perf_counter()
    for start in range(0, length, 512):
        runner.run([Segment("a", _tokens(512, start), start, pages[: pages_for(start + 512)], 0)])
    synchronize(device)
    figures[f"tokens a second in a prefill of {length}"] = length / (time.perf_counter() - began)
    executor = RankExecutor(runner)

    def step(plan: StepPlan) -> None:
        executor.submit(plan)
        executor.collect()

    for count, context in ((1, 512), (4, 512), (8, 512), (8, length - 8)):
        segment = Segment("a", _tokens(count), context, pages[: pages_for(context + count)], count)
        plan = StepPlan([segment], [SamplingInput(_GREEDY, 0, 1, context + 1, [], segment.tokens[1:])])
        figures[f"ms for {count} after {context}"] = 1e3 * seconds_of(partial(step, plan), device, from_graph=False)
    return figures | (_host_share(runner) if device.type == "cuda" else {}) | {"layers": len(decoder.layers)}


def _host_share(runner: ModelRunner) -> Figures:
    """Passes that nobody waits for take the device's time alone. The rest of a step, sampling too, counts as host."""
    engine, device = _engine(runner, 0, 1, 512), runner.model.kernels.device
    engine.add(EngineRequest("a", _tokens(512), replace(_GREEDY, max_tokens=512), 0))
    whole = seconds_of(engine.step, device, from_graph=False)
    segments = [Segment("a", [0], 560, list(range(36)), 1)]
    share = 1 - seconds_of(partial(runner.run, segments), device, from_graph=False) / whole
    return {"host's share": share, "target met": share < _MOST_HOST_SHARE}


def on_a_slice(name: str, shape: str) -> Iterator[Check]:
    kernels = open_kernels(name)
    spec = SHAPES[shape] if kernels.device.type == "cuda" else toy(SHAPES[shape])
    decoder = generated_decoder(spec, kernels, _LENGTH, Shard(0, TP))
    yield f"same tokens: {shape}", partial(_same_tokens, decoder)
    if kernels.device.type == "cuda":
        yield f"graph replay: {shape}", partial(_replay, decoder)
        yield f"steps: {shape}", partial(_steps, at_full_depth(decoder))
    else:
        yield f"steps: {shape}, at toy sizes", partial(_steps, decoder)
