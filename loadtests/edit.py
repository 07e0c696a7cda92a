"""A file edit, with and without the file as a `prediction`."""

import inspect
import json
import statistics
import time
from collections import defaultdict
from typing import Any

import typer
from openai import OpenAI

from loadtests.models import DENSE_MODEL
from loadtests.report import Report
from loadtests.server import Server
from raydec.core.scheduling import state_slots
from raydec.core.speculation import calibration, regret_budget

_EDITS = [
    (regret_budget.Account, "Rename the attribute _balance to _credit"),
    (calibration.Calibration, "Rename the parameter request_id to name"),
    (state_slots.StateSlotPool, "Rename the class to Slots"),
]


def main(model: str = DENSE_MODEL, rounds: int = 2) -> None:
    report = Report("edit", f"measured through HTTP on {model}, one greedy stream, after its prompt was cached")
    seconds, texts = defaultdict[str, float](float), defaultdict[str, set[str]](set)
    counts = defaultdict[str, list[Any]](list)
    with Server(model) as server:
        create = OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create
        for turn, (code, order) in enumerate(_EDITS * rounds):
            file = inspect.getsource(code)
            ask = f"```python\n{file}```\n{order}. Answer with the whole code, and change nothing else."
            call: dict[str, Any] = {"model": model, "messages": [{"role": "user", "content": ask}], "temperature": 0}
            create(**call, max_tokens=1)
            ways = {
                "off": {"speculation": {"max_depth": 0}},
                "n-gram drafter": {},
                "prediction": {"prediction": {"type": "content", "content": file}},
            }
            for name in reversed(ways) if turn % 2 else ways:
                began = time.perf_counter()
                answer = create(**call, max_tokens=300, extra_body=ways[name])
                seconds[name] += time.perf_counter() - began
                texts[order].add(answer.choices[0].message.content)
                counts[name].append(json.loads(answer.model_dump_json()))
    for name, answers in counts.items():
        length = statistics.mean(answer["speculation"]["acceptance_length"] for answer in answers)
        speed = sum(answer["usage"]["completion_tokens"] for answer in answers) / seconds[name]
        report.note(name, {"tokens a second": speed, "times off": seconds["off"] / seconds[name], "a step": length})
    report.note("usage", [answer["usage"]["completion_tokens_details"] for answer in counts["prediction"][:3]])
    same = all(len(each) == 1 for each in texts.values())
    report.check("the same answers", same, same)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
