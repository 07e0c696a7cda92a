"""Measures the time of one engine step in this process, by its tokens, its streams, its context and the queue."""

import itertools
import operator
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from matplotlib.figure import Figure

from loadtests.bandwidth import read_bandwidth
from loadtests.models import DENSE_MODEL, GRANITE
from loadtests.report import LoadTestReport
from raydec.bench.workloads import BUILT_IN_PROMPTS, read_workloads
from raydec.core.request import EngineRequest
from raydec.core.sampling import SamplingParams
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.step_plan import SamplerOutput, SamplingInput, Segment, StepPlan, StepResult
from raydec.core.settings import EngineSettings
from raydec.core.speculation.gate import FixedGate
from raydec.engine.engine import Engine
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.resolve import resolve_config
from raydec.worker.executor import RankExecutor
from raydec_kernels import PAGE_SIZE
from raydec_kernels.cpu import replay

CONTEXT_TOKENS = 48  # already in each stream's KV cache when a step is timed
_STEP_TOKENS = (1, 2, 3, 4, 6, 8, 12, 16)  # the step sizes that are timed
_PAGES_PER_STREAM = 8
_REPEATS = 16
_LONG_CONTEXTS = (512, 4096)
_SCHEDULING_STEPS = 2000
_SCHEDULING_WARM_UP_STEPS = 100  # the first of those, which aren't counted
_GREEDY = SamplingParams(temperature=0, max_tokens=100, seed=0)


class TimedStep(NamedTuple):
    milliseconds: float
    active_experts: float  # per layer


StepCurve = dict[int, TimedStep]  # by tokens per step


def _step_curve(repeats_by_tokens: dict[int, list[TimedStep]]) -> StepCurve:
    return {
        tokens: TimedStep(
            milliseconds=statistics.median(step.milliseconds for step in repeats),
            active_experts=statistics.mean(step.active_experts for step in repeats),
        )
        for tokens, repeats in repeats_by_tokens.items()
    }


class StepTimer:
    """Loads a model, and times hand-built steps on its executor. It uses real text, so experts route as usual."""

    def __init__(self, model: str, cache_tokens: int, **settings: str) -> None:
        values = {"model": model, "kv_cache_tokens": cache_tokens} | settings
        self.resolved, tokenizer = resolve_config(EngineSettings.from_mapping(values))
        self.engine = build_local_engine(self.resolved)
        self.texts = [tokenizer.encode(chat[0]["content"]) for chat in read_workloads(BUILT_IN_PROMPTS)["editing"]]

    def time_step(self, streams: list[int], start: int, num_tokens: int) -> TimedStep:
        """Runs `num_tokens` of each stream's text from position `start`, verifying all but the first as drafts."""
        segments = []
        sampling_inputs = []
        for stream in streams:
            tokens = self.texts[stream][start : start + num_tokens]
            pages = list(range(stream * _PAGES_PER_STREAM, (stream + 1) * _PAGES_PER_STREAM))
            segments.append(Segment(str(stream), tokens, start, pages, num_sampled=num_tokens))
            sampling_inputs.append(
                SamplingInput(_GREEDY, choice=0, prompt_length=1, position=start + 1, history=[], drafts=tokens[1:])
            )
        began = time.perf_counter()
        self.engine.executor.submit(StepPlan(segments, sampling_inputs))
        active_experts = self.engine.executor.collect().mean_active_experts
        return TimedStep(1000 * (time.perf_counter() - began), active_experts)

    def curves(self, with_width: bool) -> tuple[StepCurve, StepCurve]:
        """Returns step times by depth (one stream, with drafts) and by width (many streams, one token each).

        The sizes are interleaved, so that a drift in the machine's speed affects them all equally.
        """
        for stream in range(len(self.texts)):
            self.time_step([stream], 0, CONTEXT_TOKENS)
        by_depth = defaultdict(list)
        by_width = defaultdict(list)
        for repeat, tokens in itertools.product(range(_REPEATS), _STEP_TOKENS):
            streams = [(repeat + offset) % len(self.texts) for offset in range(tokens)]
            by_depth[tokens].append(self.time_step(streams[:1], CONTEXT_TOKENS, tokens))
            if with_width:
                by_width[tokens].append(self.time_step(streams, CONTEXT_TOKENS, 1))
        return _step_curve(by_depth), _step_curve(by_width)


@contextmanager
def _timing_kernels(engine: Engine) -> Iterator[Callable[[], float]]:
    """Times every call into compiled code, eager or replayed. Yields a function that returns the seconds so far."""
    total_seconds = 0.0

    def with_timer(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def timed_kernel(*arguments: Any) -> Any:
            nonlocal total_seconds
            began = time.perf_counter()
            result = kernel(*arguments)
            total_seconds += time.perf_counter() - began
            return result

        return timed_kernel

    assert isinstance(engine.executor, RankExecutor)
    with (
        patch.object(engine.executor.runner.model.kernels, "_call", with_timer(operator.call)),
        patch.object(replay, "run_calls", with_timer(replay.run_calls)),
    ):
        yield lambda: total_seconds


def _time_decode(engine: Engine, prompt: list[int], max_depth: int) -> tuple[float, float]:
    """Returns the median decode step's seconds, and the fraction of all steps' time that is outside kernels."""
    engine.add(EngineRequest("timed", prompt, _GREEDY, max_depth))
    while not engine.step():  # prefill, up to the first token
        pass
    step_seconds = []
    with _timing_kernels(engine) as kernel_seconds:
        while engine.busy:
            began = time.perf_counter()
            engine.step()
            step_seconds.append(time.perf_counter() - began)
    return statistics.median(step_seconds), 1 - kernel_seconds() / sum(step_seconds)


def _report_long_contexts(report: LoadTestReport, name: str, timer: StepTimer, bandwidth: float) -> None:
    """Compares the time that a longer context adds to a step with the time to read its KV cache."""
    long_text = [token for text in timer.texts for token in text] * 8
    step_ms = {}
    for context in _LONG_CONTEXTS:
        seconds, _ = _time_decode(timer.engine, long_text[:context], max_depth=0)
        step_ms[context] = 1000 * seconds
    report.note(f"{name}, ms a token by context", step_ms)
    shortest, longest = _LONG_CONTEXTS
    added_ms = step_ms[longest] - step_ms[shortest]
    read_ms = 1000 * (longest - shortest) * timer.resolved.target.cost.kv_bytes / bandwidth
    report.note(f"{name}: ms that the longer context adds, and ms to read the added cache", [added_ms, read_ms])


class _InstantExecutor:
    """An executor that runs no model, so that a step's time is all scheduling."""

    def submit(self, plan: StepPlan) -> None:
        self._plan = plan

    def publish_hidden_states(self) -> None:
        pass

    def collect(self) -> StepResult:
        return StepResult([SamplerOutput([1], []) for _ in self._plan.sampling_inputs])


def _scheduling_microseconds(num_waiting: int) -> float:
    """Returns the engine's own time per step with 64 streams, while `num_waiting` requests are kept in its queue."""
    scheduler = Scheduler(PagePool(4096, PAGE_SIZE), 512, 64)
    engine = Engine(scheduler, _InstantExecutor(), FixedGate(0), None)
    indices = itertools.count()
    step_seconds = []
    for _ in range(_SCHEDULING_STEPS):
        began = time.perf_counter()
        while len(scheduler.waiting) < num_waiting:
            index = next(indices)
            engine.add(EngineRequest(str(index), [index] * 200, replace(_GREEDY, max_tokens=50 + index % 100)))
        engine.step()
        step_seconds.append(time.perf_counter() - began)
    return 1e6 * statistics.mean(step_seconds[_SCHEDULING_WARM_UP_STEPS:])


def _save_chart(report: LoadTestReport, suffix: str, title: str, panels: dict[str, dict[str, list[float]]]) -> None:
    """`panels` maps each panel's y label to its named lines, which have a value for each step size."""
    figure = Figure((1 + 4 * len(panels), 3.5), layout="constrained")
    for axes, (label, lines) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name, values in lines.items():
            axes.plot(_STEP_TOKENS, values, "o-", label=name)
        axes.set(xlabel="tokens per step", ylabel=label, xticks=_STEP_TOKENS, ylim=0)
        axes.legend()
    figure.suptitle(title)
    figure.savefig(report.path(suffix), dpi=110)


def _milliseconds(curves: dict[str, StepCurve]) -> dict[str, list[float]]:
    return {name: [step.milliseconds for step in curve.values()] for name, curve in curves.items()}


def _save_charts(report: LoadTestReport, dense: StepCurve, by_depth: StepCurve, by_width: StepCurve) -> None:
    times = _milliseconds({"granite (MoE)": by_depth, "SmolLM2-1.7B (dense)": dense})
    relative_times = {name: [ms / values[0] for ms in values] for name, values in times.items()}
    panels = {"ms": times, "time relative to a 1-token step": relative_times}
    _save_chart(report, "-verify-tax.png", "The cost of verifying draft tokens, measured", panels)

    curves = {"one stream, with drafts": by_depth, "many streams, one token each": by_width}
    active_experts = {name: [step.active_experts for step in curve.values()] for name, curve in curves.items()}
    panels = {"ms": _milliseconds(curves), "active experts per layer, of 32": active_experts}
    _save_chart(report, "-width-depth.png", "More streams against more drafts on granite, measured", panels)


def main() -> None:
    torch.set_num_threads(1)
    report = LoadTestReport("steps", f"measured in one process: medians of {_REPEATS} steps")
    bandwidth = read_bandwidth()
    report.note("read bandwidth, GB a second", bandwidth / 1e9)

    dense, _ = StepTimer(DENSE_MODEL, cache_tokens=2048).curves(with_width=False)
    report.note("1.7B by depth", {tokens: step.milliseconds for tokens, step in dense.items()})
    report.at_most("1.7B, a 4-token step to a 1-token step", dense[4].milliseconds / dense[1].milliseconds, 1.3)

    granite = StepTimer(GRANITE, cache_tokens=2048)
    by_depth, by_width = granite.curves(with_width=True)
    report.note("granite by depth: ms and experts", by_depth)
    report.note("granite by width: ms and experts", by_width)
    _, fraction_outside_kernels = _time_decode(granite.engine, granite.texts[0][:20], max_depth=16)
    report.at_most("granite, share of a step outside kernels", fraction_outside_kernels, 0.1)
    for cache_dtype in ("auto", "bf16"):
        int4 = StepTimer(GRANITE, cache_tokens=12288, quantize="int4", kv_cache_dtype=cache_dtype)
        if cache_dtype == "auto":
            _, fraction_outside_kernels = _time_decode(int4.engine, int4.texts[0][:20], max_depth=16)
            report.at_most("granite in int4, share of a step outside kernels", fraction_outside_kernels, 0.06)
        _report_long_contexts(report, f"granite in int4, {cache_dtype} cache", int4, bandwidth)

    scheduling = {num_waiting: _scheduling_microseconds(num_waiting) for num_waiting in (100, 1000)}
    report.note("microseconds of scheduling a step, by queue", scheduling)
    _save_charts(report, dense, by_depth, by_width)
    report.finish()


if __name__ == "__main__":
    main()
