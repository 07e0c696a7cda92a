"""A trained drafter on unseen prompts: against no speculation, the n-gram drafter, and itself without its head."""

import json
import shutil
import tempfile
import time
import urllib.request
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import typer
from safetensors.torch import load_file, save_file

from loadtests.models import SMALL_MODEL
from loadtests.report import Report
from loadtests.server import Server
from loadtests.turns import Stage
from raydec.bench.workloads import Chat, read_workloads
from raydec.models.learned.spec import EXTRAS_FILE

_OFF, _TRAINED, _HEADLESS = "off", "default", "headless"


def _without_head(drafter: Path, folder: Path) -> Path:
    shutil.copytree(drafter, folder, dirs_exist_ok=True)
    save_file({"vocabulary": load_file(drafter / EXTRAS_FILE)["vocabulary"]}, folder / EXTRAS_FILE)
    return folder


def _ask(server: Server, chat: Chat, name: str, max_tokens: int) -> dict[str, Any]:
    body = {"model": server.model, "messages": chat, "temperature": 0, "max_tokens": max_tokens}
    body |= {} if name == _OFF else {"speculation": {"drafter": name}}
    headers, began = {"content-type": "application/json"}, time.perf_counter()
    request = urllib.request.Request(f"{server.url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=600) as response:
        return dict(json.load(response), seconds=time.perf_counter() - began)


def _ratio(slower: list[dict[str, Any]], faster: list[dict[str, Any]]) -> list[float]:
    """Of their total times, and its 95% interval over resamples of the prompts."""
    seconds = np.array([[answer["seconds"] for answer in answers] for answers in (slower, faster)])
    totals = seconds[:, np.random.default_rng(0).integers(len(slower), size=(2000, len(slower)))].sum(-1)
    return [float(np.divide(*seconds.sum(1))), *np.percentile(totals[0] / totals[1], [2.5, 97.5]).tolist()]


def main(drafter: Path, prompts: Path, model: str = SMALL_MODEL, requests: int = 24, max_tokens: int = 192) -> None:
    method = f"measured through HTTP, one greedy stream of up to {max_tokens} tokens, prefill included"
    report, answers = Report(f"drafter-{model.rpartition('/')[2]}", method), defaultdict[str, list[Any]](list)
    chats = [chat for workload in read_workloads(prompts).values() for chat in workload]
    flags: dict[str, Any] = {"no_prefix_cache": True}  # or only the first contender would read each prompt
    with Stage() as stage, tempfile.TemporaryDirectory() as scratch:
        others = f"{_HEADLESS}={_without_head(drafter, Path(scratch))},ngram=ngram"
        stage.add(plain := Server(model, drafter="none", **flags))
        stage.add(drafting := Server(model, drafter=drafter, drafters=others, **flags))
        names = [_TRAINED, _HEADLESS, "ngram", _OFF]
        for number, chat in enumerate([chats[-1], *chats[:requests]]):  # the first warms up
            for name in reversed(names) if number % 2 else names:
                stage.wake(server := plain if name == _OFF else drafting)
                answers[name] += [_ask(server, chat, name, max_tokens)][: bool(number)]
    for name, own in answers.items():
        steps, drafted, accepted = (sum(a["speculation"][key] for a in own) for key in ("steps", "drafted", "accepted"))
        speed = sum(answer["usage"]["completion_tokens"] for answer in own) / sum(answer["seconds"] for answer in own)
        counts = {"tokens a step": 1 + accepted / steps, "drafts a step": drafted / steps}
        report.note(name, {"tokens a second": speed, "times off": _ratio(answers[_OFF], own)} | counts)
    report.note("with the confidence head, times without", _ratio(answers[_HEADLESS], answers[_TRAINED]))
    same = len({json.dumps([answer["choices"] for answer in own]) for own in answers.values()}) == 1
    report.check("the same answers", same, same)
    report.at_least("the trained drafter to off", _ratio(answers[_OFF], answers[_TRAINED])[0], 1.2)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
