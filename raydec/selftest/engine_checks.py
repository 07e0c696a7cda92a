"""Checks the engine on one rank's shard of a frontier model: batch invariance, CUDA graphs, and step times."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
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
from raydec.models.cache_config import PAGE_SIZE, CacheConfig, pages_for
from raydec.models.decoder import Decoder
from raydec.models.sharding import Shard
from raydec.selftest.findings import Check, Figures
from raydec.selftest.generated import generated_decoder
from raydec.selftest.kernel_checks import open_kernels
from raydec.selftest.shapes import SHAPES, TP_SIZE, at_full_depth, at_toy_size
from raydec.selftest.timing import median_seconds, synchronize
from raydec.worker.cpu_model_runner import CpuModelRunner, can_record
from raydec.worker.cuda_graphs import new_capture_function
from raydec.worker.executor import RankExecutor
from raydec.worker.gpu_model_runner import GpuModelRunner
from raydec.worker.model_runner import ModelRunner

_MAX_MODEL_LEN = 16384
_CHUNK_TOKENS = 512  # per step of a prefill; also the length of the short context in the timings
_CPU_PREFILL_TOKENS = 1024  # a GPU's timed prefill is nearly _MAX_MODEL_LEN
_MAX_HOST_FRACTION = 0.1  # the goal for the part of a GPU step's time that is spent on the host
_CACHE_CONFIG = CacheConfig(num_pages=pages_for(_MAX_MODEL_LEN), max_running=4, num_snapshots=2)
_GREEDY = SamplingParams(temperature=0, seed=0)


@dataclass
class _Generation:
    """What an engine produced for a set of requests."""

    outputs: dict[str, list[object]] = field(default_factory=dict)  # (token, logprobs) pairs, by request id
    num_drafted: int = 0
    num_accepted: int = 0


def _random_tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(1000), k=count)


def _new_runner(decoder: Decoder, use_graphs: bool = True) -> ModelRunner:
    if use_graphs and can_record(decoder, _CACHE_CONFIG):
        return CpuModelRunner(decoder, _CACHE_CONFIG, _MAX_MODEL_LEN)
    if not decoder.kernels.name.startswith("gpu"):
        return ModelRunner(decoder, _CACHE_CONFIG)
    capture = new_capture_function() if use_graphs and decoder.kernels.device.type == "cuda" else None
    return GpuModelRunner(decoder, _CACHE_CONFIG, _MAX_MODEL_LEN, capture)


def _new_engine(runner: ModelRunner, depth: int, max_running: int, max_batch_tokens: int) -> Engine:
    """Builds an engine with n-gram drafts of a fixed depth. A depth of 0 also turns the prefix cache off."""
    prefix_caching = depth > 0
    state_slots = (
        StateSlotPool(_CACHE_CONFIG.max_running, _CACHE_CONFIG.num_snapshots)
        if runner.model.spec.needs_state_slots
        else None
    )
    page_pool = PagePool(_CACHE_CONFIG.num_pages, PAGE_SIZE, prefix_caching, state_slots)
    scheduler = Scheduler(page_pool, max_batch_tokens, max_running)
    return Engine(scheduler, RankExecutor(runner), FixedGate(depth), NgramDrafter())


def _generate(runner: ModelRunner, depth: int, max_running: int, max_batch_tokens: int) -> _Generation:
    """Runs five requests with common prefixes, which alternate between greedy and sampled."""
    engine = _new_engine(runner, depth, max_running, max_batch_tokens)
    logit_bias = dict.fromkeys(range(3), 12.0)  # makes the output repetitive, so that n-gram drafts find matches
    sampling = SamplingParams(max_tokens=24, seed=1, logprobs=1, logit_bias=logit_bias)
    for index, length in enumerate((1, 150, 40, 150, 170)):
        engine.add(EngineRequest(str(index), _random_tokens(length), replace(sampling, temperature=index % 2), depth))
    generation = _Generation()
    while engine.busy:
        for update in engine.step():
            output = generation.outputs.setdefault(update.request_id, [])
            output.extend(zip(update.tokens, update.logprobs, strict=True))
            generation.num_drafted += update.speculation.drafted
            generation.num_accepted += update.speculation.accepted
    return generation


def _check_same_tokens(decoder: Decoder) -> Figures:
    """Compares running one request at a time with running them all with every optimisation on."""
    plain = _generate(_new_runner(decoder, use_graphs=False), depth=0, max_running=1, max_batch_tokens=_CHUNK_TOKENS)
    optimized = _generate(_new_runner(decoder), depth=5, max_running=4, max_batch_tokens=37)
    if optimized.outputs != plain.outputs:
        raise AssertionError("outputs changed with speculation, batching, chunked prefill, prefix caching and graphs")
    if not 0 < optimized.num_accepted < optimized.num_drafted:
        raise AssertionError(
            f"{optimized.num_accepted} of {optimized.num_drafted} drafts were accepted, "
            "but this check needs both accepted and rejected drafts"
        )
    return {"drafted": optimized.num_drafted, "accepted": optimized.num_accepted}


def _check_graph_replay(decoder: Decoder) -> Figures:
    """Compares logits from a CUDA graph with eager ones. Every step here pads to 10 tokens, so they share one graph."""
    eager_runner = _new_runner(decoder, use_graphs=False)
    graph_runner = _new_runner(decoder)
    start = 0
    for num_tokens in (10, 9, 10, 9):
        segments = [Segment("a", _random_tokens(num_tokens, start), start, pages=[0, 1, 2], num_sampled=num_tokens)]
        graph_logits, _ = graph_runner.run(segments)
        eager_logits, _ = eager_runner.run(segments)
        if graph_logits is None or eager_logits is None or not torch.equal(graph_logits, eager_logits):
            raise AssertionError(f"a step of {num_tokens} tokens from a CUDA graph differs from the eager step")
        start += num_tokens
    return {}


def _prefill_seconds(runner: ModelRunner, num_tokens: int) -> float:
    device = runner.model.kernels.device

    def prefill_chunk(start: int, num_sampled: int) -> None:
        pages = list(range(pages_for(start + _CHUNK_TOKENS)))
        runner.run([Segment("a", _random_tokens(_CHUNK_TOKENS, start), start, pages, num_sampled)])

    prefill_chunk(0, num_sampled=1)  # a warm-up, which compiles the kernels
    synchronize(device)
    started = time.perf_counter()
    for start in range(0, num_tokens, _CHUNK_TOKENS):
        prefill_chunk(start, num_sampled=0)
    synchronize(device)
    return time.perf_counter() - started


def _verify_seconds(executor: RankExecutor, device: torch.device, num_tokens: int, context_len: int) -> float:
    """Times a step of one request that runs one new token and `num_tokens - 1` drafts, and samples them all."""
    tokens = _random_tokens(num_tokens)
    pages = list(range(pages_for(context_len + num_tokens)))
    segment = Segment("a", tokens, context_len, pages, num_sampled=num_tokens)
    sampling_input = SamplingInput(
        _GREEDY, choice=0, prompt_length=1, position=context_len + 1, history=[], drafts=tokens[1:]
    )
    plan = StepPlan([segment], [sampling_input])

    def step() -> None:
        executor.submit(plan)
        executor.collect()

    return median_seconds(step, device, use_graph=False)


def _measure_host_fraction(runner: ModelRunner) -> Figures:
    """Measures how much of a decode step is not the forward pass. Sampling counts as host time.

    Forward passes that are queued without waiting for their results take only the GPU's time.
    """
    engine = _new_engine(runner, depth=0, max_running=1, max_batch_tokens=_CHUNK_TOKENS)
    device = runner.model.kernels.device
    engine.add(EngineRequest("a", _random_tokens(_CHUNK_TOKENS), replace(_GREEDY, max_tokens=512), 0))
    step_seconds = median_seconds(engine.step, device, use_graph=False)
    position = 560  # about the middle of the steps that were just timed
    segments = [Segment("a", [0], position, pages=list(range(pages_for(position + 1))), num_sampled=1)]
    forward_seconds = median_seconds(partial(runner.run, segments), device, use_graph=False)
    host_fraction = 1 - forward_seconds / step_seconds
    return {"host's share": host_fraction, "target met": host_fraction < _MAX_HOST_FRACTION}


def _time_steps(decoder: Decoder) -> Figures:
    """Times a long prefill, and then steps of a few tokens at a short context and at a long one."""
    runner = _new_runner(decoder)
    device = decoder.kernels.device
    on_gpu = device.type == "cuda"
    prefill_len = _MAX_MODEL_LEN - _CHUNK_TOKENS if on_gpu else _CPU_PREFILL_TOKENS
    figures: Figures = {
        f"tokens a second in a prefill of {prefill_len}": prefill_len / _prefill_seconds(runner, prefill_len)
    }
    executor = RankExecutor(runner)
    for num_tokens, context_len in ((1, _CHUNK_TOKENS), (4, _CHUNK_TOKENS), (8, _CHUNK_TOKENS), (8, prefill_len - 8)):
        seconds = _verify_seconds(executor, device, num_tokens, context_len)
        figures[f"ms for {num_tokens} after {context_len}"] = 1e3 * seconds
    if on_gpu:
        figures |= _measure_host_fraction(runner)
    return figures | {"layers": len(decoder.layers)}


def engine_checks(backend: str, shape: str) -> Iterator[Check]:
    """Yields the checks of one model shape: at its real sizes on a GPU, and at toy sizes on a CPU."""
    kernels = open_kernels(backend)
    on_gpu = kernels.device.type == "cuda"
    spec = SHAPES[shape] if on_gpu else at_toy_size(SHAPES[shape])
    decoder = generated_decoder(spec, kernels, _MAX_MODEL_LEN, Shard(0, TP_SIZE))
    yield f"same tokens: {shape}", partial(_check_same_tokens, decoder)
    if on_gpu:
        yield f"graph replay: {shape}", partial(_check_graph_replay, decoder)
        yield f"steps: {shape}", partial(_time_steps, at_full_depth(decoder))
    else:
        yield f"steps: {shape}, at toy sizes", partial(_time_steps, decoder)
