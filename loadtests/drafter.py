"""Measures a trained drafter on prompts that it wasn't trained on.

It is compared with no speculation, with the n-gram drafter, and with itself without its confidence head.
"""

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
from loadtests.report import LoadTestReport
from loadtests.server import Server
from loadtests.time_sharing import TimeSharedServers
from raydec.bench.workloads import Chat, read_workloads
from raydec.models.learned.spec import EXTRAS_FILE

# The contenders. All but the first are also the names by which a request picks its drafter.
_OFF = "off"
_TRAINED = "default"
_HEADLESS = "headless"
_CONTENDERS = (_TRAINED, _HEADLESS, "ngram", _OFF)
_BOOTSTRAP_RESAMPLES = 2000


def _copy_without_confidence_head(drafter: Path, folder: Path) -> Path:
    shutil.copytree(drafter, folder, dirs_exist_ok=True)
    save_file({"vocabulary": load_file(drafter / EXTRAS_FILE)["vocabulary"]}, folder / EXTRAS_FILE)
    return folder


def _timed_completion(server: Server, chat: Chat, contender: str, max_tokens: int) -> dict[str, Any]:
    """Returns the server's response, with the request's duration added under "seconds"."""
    body = {"model": server.model, "messages": chat, "temperature": 0, "max_tokens": max_tokens}
    if contender != _OFF:
        body["speculation"] = {"drafter": contender}
    headers = {"content-type": "application/json"}
    began = time.perf_counter()
    request = urllib.request.Request(f"{server.url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=600) as response:
        return dict(json.load(response), seconds=time.perf_counter() - began)


def _speedup(baseline: list[dict[str, Any]], contender: list[dict[str, Any]]) -> list[float]:
    """Returns the ratio of the two total times, and both ends of its 95% bootstrap interval over the prompts."""
    baseline_seconds = np.array([response["seconds"] for response in baseline])
    contender_seconds = np.array([response["seconds"] for response in contender])
    resamples = np.random.default_rng(0).integers(len(baseline), size=(_BOOTSTRAP_RESAMPLES, len(baseline)))
    ratios = baseline_seconds[resamples].sum(-1) / contender_seconds[resamples].sum(-1)
    return [float(baseline_seconds.sum() / contender_seconds.sum()), *np.percentile(ratios, [2.5, 97.5]).tolist()]


def _findings(responses: list[dict[str, Any]], baseline: list[dict[str, Any]]) -> dict[str, Any]:
    def total(key: str) -> int:
        return sum(response["speculation"][key] for response in responses)

    tokens = sum(response["usage"]["completion_tokens"] for response in responses)
    return {
        "tokens a second": tokens / sum(response["seconds"] for response in responses),
        "times off": _speedup(baseline, responses),
        "tokens a step": 1 + total("accepted") / total("steps"),
        "drafts a step": total("drafted") / total("steps"),
    }


def main(drafter: Path, prompts: Path, model: str = SMALL_MODEL, requests: int = 24, max_tokens: int = 192) -> None:
    """Measure the drafter in the folder DRAFTER on the prompts in the file PROMPTS."""
    method = f"measured through HTTP, one greedy stream of up to {max_tokens} tokens, prefill included"
    report = LoadTestReport(f"drafter-{model.rpartition('/')[2]}", method)
    chats = [chat for workload in read_workloads(prompts).values() for chat in workload]
    responses = defaultdict[str, list[Any]](list)
    flags: dict[str, Any] = {"no_prefix_cache": True}  # otherwise only the first contender would prefill each prompt
    with TimeSharedServers() as servers, tempfile.TemporaryDirectory() as scratch:
        other_drafters = f"{_HEADLESS}={_copy_without_confidence_head(drafter, Path(scratch))},ngram=ngram"
        plain_server = Server(model, drafter="none", **flags)
        servers.start(plain_server)
        drafting_server = Server(model, drafter=drafter, drafters=other_drafters, **flags)
        servers.start(drafting_server)
        for index, chat in enumerate([chats[-1], *chats[:requests]]):
            for name in reversed(_CONTENDERS) if index % 2 else _CONTENDERS:
                server = plain_server if name == _OFF else drafting_server
                servers.activate(server)
                responses[name].append(_timed_completion(server, chat, name, max_tokens))
    measured = {name: each[1:] for name, each in responses.items()}  # the first chat was a warm-up
    for name, each in measured.items():
        report.note(name, _findings(each, baseline=measured[_OFF]))
    report.note("with the confidence head, times without", _speedup(measured[_HEADLESS], measured[_TRAINED]))
    outputs = {json.dumps([response["choices"] for response in each]) for each in measured.values()}
    all_same = len(outputs) == 1
    report.check("the same answers", all_same, all_same)
    speedup, _, _ = _speedup(measured[_OFF], measured[_TRAINED])
    report.at_least("the trained drafter to off", speedup, 1.2)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
