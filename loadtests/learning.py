"""Serves one greedy stream with `--learn`, idle half of the time, and measures what the drafter has learnt.

The traffic takes turns among the learnt drafter, the n-gram drafter and no speculation, which gives the chart. The
targets are measured afterwards, in turns on unseen prompts, with no speculation on a server that doesn't learn.
"""

import importlib
import inspect
import itertools
import json
import random
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import typer

from loadtests.intervals import speed_ratio
from loadtests.models import SMALL_MODEL
from loadtests.report import LoadTestReport
from loadtests.server import Server
from loadtests.time_sharing import TimeSharedServers
from raydec.bench.workloads import MIXED, Chat, read_workloads, select_workloads

_SPECULATION: dict[str, dict[str, Any]] = {
    "learnt": {"drafter": "default"},
    "n-gram": {"drafter": "copies"},
    "off": {"drafter": "copies", "max_depth": 0},
}
_TRAFFIC_TURNS = ("learnt", "n-gram", "learnt", "learnt", "off", "learnt", "learnt", "learnt")
_BUSY_SECONDS = 30  # and then the server is idle for as long
_CHART_POINTS = 18
_MAX_TOKENS = 256
_MAX_PROMPT_CHARACTERS = 2000
_MIN_RATIO_TO_OFF = 0.98
_MIN_RATIO_WHILE_LEARNING = 0.97
_DOCUMENTED_MODULES = (
    "ast base64 calendar codecs difflib dis email.utils filecmp fnmatch functools gettext glob heapq inspect "
    "ipaddress linecache locale logging mimetypes os pkgutil platform posixpath pprint pydoc re shlex shutil "
    "statistics string sysconfig tempfile textwrap threading traceback urllib.parse urllib.request uuid warnings"
)


class _Answer(NamedTuple):
    text: str
    num_tokens: int
    num_steps: int
    seconds: float


def _ask(server: Server, chat: Chat, **speculation: Any) -> _Answer:
    body = {"messages": chat, "temperature": 0, "max_tokens": _MAX_TOKENS, "speculation": speculation}
    request = urllib.request.Request(f"{server.url}/v1/chat/completions", json.dumps(body).encode())
    started_at = time.perf_counter()
    with urllib.request.urlopen(request, timeout=600) as response:
        answer = json.load(response)
    text = answer["choices"][0]["message"]["content"]
    seconds = time.perf_counter() - started_at
    return _Answer(text, answer["usage"]["completion_tokens"], answer["speculation"]["steps"], seconds)


def _read_chats(path: Path) -> list[Chat]:
    chats = select_workloads(read_workloads(path), [MIXED])[MIXED]
    return [chat for chat in chats if len(chat[-1]["content"]) <= _MAX_PROMPT_CHARACTERS]


def _coding_chats() -> list[Chat]:
    """The second subject: a request to write each documented function of some of Python's own modules."""
    prompts = set()
    for module in map(importlib.import_module, _DOCUMENTED_MODULES.split()):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if summary := " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split()):
                prompts.add(f"Write a Python function named {name}. Its job: {summary}")
    shuffled = random.Random(0).sample(sorted(prompts), len(prompts))
    return [[{"role": "user", "content": prompt}] for prompt in shuffled]


class _Experiment:
    def __init__(
        self, report: LoadTestReport, servers: TimeSharedServers, learning: Server, plain: Server, record: Path
    ) -> None:
        """`record` holds the traffic so far, which a later run goes on from."""
        earlier = json.loads(record.read_text()) if record.exists() else []
        # Each entry is the minutes served, the contender and its answer.
        self.traffic = [(minute, name, _Answer(*answer)) for minute, name, answer in earlier]
        self.minutes: float = self.traffic[-1][0] + _BUSY_SECONDS / 60 if self.traffic else 0.0
        self._record = record
        self._report = report
        self._servers = servers
        self._learning = learning
        self._plain = plain

    def serve(self, chats: Iterator[Chat], minutes: float) -> None:
        self._servers.activate(self._learning)
        origin = time.monotonic() - 60 * self.minutes
        end = self.minutes + minutes
        while self.minutes < end:
            busy_since = time.monotonic()
            while time.monotonic() - busy_since < _BUSY_SECONDS:
                name = _TRAFFIC_TURNS[len(self.traffic) % len(_TRAFFIC_TURNS)]
                answer = _ask(self._learning, next(chats), **_SPECULATION[name])
                self.traffic.append(((time.monotonic() - origin) / 60, name, answer))
            time.sleep(time.monotonic() - busy_since)
            self.minutes = (time.monotonic() - origin) / 60
            self._record.write_text(json.dumps(self.traffic))
        self._report.note(f"after {end:g} minutes", json.loads(self._learning.get("/status"))["learning"])

    def measure(self, label: str, chats: list[Chat], min_to_ngram: float, min_to_off: float) -> None:
        answers = defaultdict(list)
        for index, chat in enumerate(chats):
            for name in reversed(_SPECULATION) if index % 2 else _SPECULATION:
                server = self._plain if name == "off" else self._learning
                self._servers.activate(server)
                options = {} if name == "off" else _SPECULATION[name]
                answers[name].append(_ask(server, chat, learn=False, **options))
        seconds = {name: [answer.seconds for answer in each] for name, each in answers.items()}
        for baseline, minimum in (("n-gram", min_to_ngram), ("off", min_to_off)):
            ratio = speed_ratio(seconds["learnt"], seconds[baseline])
            self._report.check(f"{label}, learnt to {baseline} (at least {minimum:g})", ratio, ratio.value >= minimum)
        for name, each in answers.items():
            num_tokens = sum(answer.num_tokens for answer in each)
            tokens_a_step = (num_tokens - len(each)) / sum(answer.num_steps for answer in each)
            self._report.note(
                f"{label}, {name}: tokens a second, and a step", [num_tokens / sum(seconds[name]), tokens_a_step]
            )
        all_same = len({tuple(answer.text for answer in each) for each in answers.values()}) == 1
        self._report.check(f"{label}, the same answers", all_same, all_same)

    def measure_cost_of_learning(self, chats: list[Chat]) -> None:
        """Neither server speculates. The one that learns captures each request, and trains until the next one comes."""
        seconds = defaultdict(list)
        for chat in chats:
            for server, options in ((self._plain, {}), (self._learning, _SPECULATION["off"])):
                self._servers.activate(server)
                seconds[server].append(_ask(server, chat, **options).seconds)
        ratio = speed_ratio(seconds[self._learning], seconds[self._plain])
        label = f"capturing and learning, to without (at least {_MIN_RATIO_WHILE_LEARNING:g})"
        self._report.check(label, ratio, ratio.value >= _MIN_RATIO_WHILE_LEARNING)

    def write_chart(self, changed_at: float | None) -> None:
        from matplotlib.figure import Figure

        window = self.minutes / _CHART_POINTS
        totals: dict[str, dict[int, list[float]]] = {name: defaultdict(lambda: [0.0, 0.0]) for name in _SPECULATION}
        for minute, name, answer in self.traffic:
            totals[name][int(minute / window)][0] += answer.num_tokens
            totals[name][int(minute / window)][1] += answer.seconds
        figure = Figure((7, 3.4), layout="constrained")
        axes = figure.subplots()
        for name, windows in totals.items():
            points = [((index + 0.5) * window, tokens / seconds) for index, (tokens, seconds) in windows.items()]
            self._report.note(f"tokens a second by minute, {name}", points)
            axes.plot(*zip(*points, strict=True), "o-", label=name)
        if changed_at:
            axes.axvline(changed_at, color="grey", linestyle=":", label="the subject changes")
        axes.set(title=self._learning.model, xlabel="minutes served", ylabel="tokens per second", ylim=(0, None))
        axes.legend()
        figure.savefig(self._report.path(".png"), dpi=110)


def main(
    traffic: Path,
    unseen: Path,
    model: str = SMALL_MODEL,
    minutes: float = 30,
    requests: int = 24,
    min_to_ngram: float = 1.4,
    min_to_off: float = _MIN_RATIO_TO_OFF,
    coding_minutes: float = 0,
    mixed: Path | None = None,
    quantize: str | None = None,
    folder: Path | None = None,
) -> None:
    """Learn from the prompts in the file TRAFFIC, and measure on --requests of those in UNSEEN.

    With --coding-minutes, the traffic then turns to coding, and unseen requests of that kind are measured before and
    after. --mixed is a file of prompts on any subjects, to measure on at the end.
    With --folder, what was learnt is kept, and an earlier run's learning and traffic go on for --minutes more.
    """
    method = f"measured through HTTP, one greedy stream of up to {_MAX_TOKENS} tokens, prefill included"
    report = LoadTestReport(f"learning-{model.rpartition('/')[2]}", method)
    flags: dict[str, Any] = {"no_prefix_cache": True}  # otherwise only the first contender would prefill each prompt
    if quantize:
        flags["quantize"] = quantize
    with tempfile.TemporaryDirectory() as scratch, TimeSharedServers() as servers:
        plain = Server(model, drafter="none", **flags)
        learning = Server(model, learn=folder or scratch, drafters="copies=ngram", **flags)
        servers.start(learning)
        experiment = _Experiment(report, servers, learning, plain, Path(folder or scratch) / "traffic.json")
        chats = itertools.islice(itertools.cycle(_read_chats(traffic)), len(experiment.traffic), None)
        experiment.serve(chats, minutes)
        servers.start(plain)
        experiment.measure("unseen", _read_chats(unseen)[:requests], min_to_ngram, min_to_off)
        experiment.measure_cost_of_learning(list(itertools.islice(chats, requests // 2)))
        changed_at = experiment.minutes if coding_minutes else None
        never_slower = (_MIN_RATIO_TO_OFF, _MIN_RATIO_TO_OFF)
        if coding_minutes:
            coding = _coding_chats()
            experiment.measure("coding, at first", coding[:requests], *never_slower)
            experiment.serve(itertools.cycle(coding[requests:]), coding_minutes)
            experiment.measure("coding, at last", coding[:requests], *never_slower)
        if mixed:
            experiment.measure("mixed", _read_chats(mixed)[:requests], *never_slower)
        experiment.write_chart(changed_at)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
