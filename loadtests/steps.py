"""What one step costs, in this process: by its tokens, its streams, its context and its queue."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from matplotlib.figure import Figure

from loadtests.bandwidth import read_bandwidth
from loadtests.models import DENSE_MODEL, GRANITE
from loadtests.report import Report
from raydec.bench.workloads import BUILT_IN, read_workloads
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
from raydec_kernels import PAGE_SIZE
from raydec_kernels.cpu import attention, embedding, experts, matmul, norms, sampling
from raydec_kernels.cpu.jit import ENTRY_POINTS

_TOKENS, CONTEXT, _PAGES, _REPEATS = (1, 2, 3, 4, 6, 8, 12, 16), 48, 8, 16
_GREEDY = SamplingParams(temperature=0, max_tokens=100, seed=0)
Curve = dict[int, tuple[float, float]]  # tokens a step -> (milliseconds, experts touched a layer)


class Subject:
    def __init__(self, model: str, cache_tokens: int) -> None:
        self.resolved, tokenizer = resolve_config(EngineSettings(model=model, kv_cache_tokens=cache_tokens))
        self.engine = build_local_engine(self.resolved)
        self.texts = [tokenizer.encode(chat[0]["content"]) for chat in read_workloads(BUILT_IN)["editing"]]

    def run(self, streams: list[int], start: int, count: int) -> tuple[float, float]:
        """`count` tokens of each of these streams' texts, all of them verified."""
        segments, draws = [], []
        for stream in streams:
            tokens, pages = self.texts[stream][start : start + count], range(stream * _PAGES, (stream + 1) * _PAGES)
            segments.append(Segment(str(stream), tokens, start, list(pages), count))
            draws.append(SamplingInput(_GREEDY, 0, 1, start + 1, [], tokens[1:]))
        began = time.perf_counter()
        self.engine.executor.submit(StepPlan(segments, draws))
        experts = self.engine.executor.collect().active_experts
        return 1000 * (time.perf_counter() - began), experts

    def curves(self, with_width: bool) -> tuple[Curve, Curve]:
        """By depth, and by width. The sizes take turns, so that drift falls on all alike."""
        for stream in range(len(self.texts)):
            self.run([stream], 0, CONTEXT)
        deep, wide = defaultdict(list), defaultdict(list)
        for repeat, count in itertools.product(range(_REPEATS), _TOKENS):
            streams = [(repeat + offset) % len(self.texts) for offset in range(count)]
            deep[count].append(self.run(streams[:1], CONTEXT, count))
            if with_width:
                wide[count].append(self.run(streams, CONTEXT, 1))
        depth, width = (
            {
                n: (statistics.median(ms for ms, _ in runs), statistics.mean(e for _, e in runs))
                for n, runs in by.items()
            }
            for by in (deep, wide)
        )
        return depth, width


@contextmanager
def _kernel_clock() -> Iterator[list[float]]:
    """Adds the time inside compiled code to the list's one entry. Its own cost counts as outside."""
    total = [0.0]

    def timed(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = kernel(*arguments)
            total[0] += time.perf_counter() - began
            return result

        return call

    with ExitStack() as patches:
        for module in (attention, embedding, experts, matmul, norms, sampling):
            for name, value in list(vars(module).items()):
                if any(value is entry for entry in ENTRY_POINTS):
                    patches.enter_context(patch.object(module, name, timed(value)))
        yield total


def _decode(engine: Engine, prompt: list[int], depth: int) -> tuple[float, float]:
    """The median step's seconds, and the share of all steps' time that is outside kernels."""
    engine.add(EngineRequest("timed", prompt, _GREEDY, depth))
    while not engine.step():
        pass
    seconds = []
    with _kernel_clock() as inside:
        while engine.busy:
            began = time.perf_counter()
            engine.step()
            seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), 1 - inside[0] / sum(seconds)


def _context(report: Report, subject: Subject, bandwidth: float) -> None:
    text, lengths = [token for text in subject.texts for token in text] * 8, (1024, 2048, 5120, 10240)
    steps = {length: 1000 * _decode(subject.engine, text[:length], 0)[0] for length in lengths}
    report.note("granite, ms a token by context", steps)
    reading = 1000 * (lengths[-1] - lengths[0]) * subject.resolved.target.cost.kv_bytes / bandwidth
    growth = steps[lengths[-1]] - steps[lengths[0]]
    report.note("granite, 1K to 10K of context: ms added, and ms to read the added cache", [growth, reading])


class _Instant:
    def submit(self, plan: StepPlan) -> None:
        self._plan = plan

    def publish_states(self) -> None:
        pass

    def collect(self) -> StepResult:
        return StepResult([SamplerOutput([1], []) for _ in self._plan.sampling_inputs])


def _scheduling_microseconds(waiting: int) -> float:
    """A step of 64 streams that takes no time, with the queue kept full."""
    engine = Engine(Scheduler(PagePool(4096, PAGE_SIZE), 512, 64), _Instant(), FixedGate(0), None)
    names, seconds = itertools.count(), []
    for _ in range(2000):
        began = time.perf_counter()
        while len(engine.scheduler.waiting) < waiting:
            name = next(names)
            engine.add(EngineRequest(str(name), [name] * 200, replace(_GREEDY, max_tokens=50 + name % 100)))
        engine.step()
        seconds.append(time.perf_counter() - began)
    return 1e6 * statistics.mean(seconds[100:])


def _draw(report: Report, suffix: str, title: str, panels: dict[str, dict[str, list[float]]]) -> None:
    figure = Figure((1 + 4 * len(panels), 3.5), layout="constrained")
    for axes, (label, lines) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name, values in lines.items():
            axes.plot(_TOKENS, values, "o-", label=name)
        axes.set(xlabel="tokens a step", ylabel=label, xticks=_TOKENS, ylim=0)
        axes.legend()
    figure.suptitle(title)
    figure.savefig(report.path(suffix), dpi=110)


def main() -> None:
    torch.set_num_threads(1)
    report, bandwidth = Report("steps", f"measured in one process: medians of {_REPEATS} steps"), read_bandwidth()
    report.note("read bandwidth, GB a second", bandwidth / 1e9)
    dense, _ = Subject(DENSE_MODEL, 2048).curves(with_width=False)
    report.note("1.7B by depth", {count: ms for count, (ms, _) in dense.items()})
    report.at_most("1.7B, a 4-token step to a 1-token step", dense[4][0] / dense[1][0], 1.3)
    granite = Subject(GRANITE, 12288)
    depth, width = granite.curves(with_width=True)
    report.note("granite by depth: ms and experts", depth)
    report.note("granite by width: ms and experts", width)
    report.at_most(
        "granite, share of a step outside kernels", _decode(granite.engine, granite.texts[0][:20], 16)[1], 0.1
    )
    _context(report, granite, bandwidth)
    report.note("microseconds of scheduling a step, by queue", {n: _scheduling_microseconds(n) for n in (100, 1000)})

    models = {"granite (MoE)": depth, "SmolLM2-1.7B (dense)": dense}
    times = {name: [ms for ms, _ in curve.values()] for name, curve in models.items()}
    taxes = {name: [ms / values[0] for ms in values] for name, values in times.items()}
    _draw(report, "-verify-tax.png", "The verify tax, measured", {"ms": times, "cost in 1-token steps": taxes})
    shapes = {"depth: one stream, with drafts": depth, "width: one token a stream": width}
    panels = {
        label: {name: [point[index] for point in curve.values()] for name, curve in shapes.items()}
        for index, label in enumerate(("ms", "experts touched a layer, of 32"))
    }
    _draw(report, "-width-depth.png", "Width against depth on granite, measured", panels)
    report.finish()


if __name__ == "__main__":
    main()
