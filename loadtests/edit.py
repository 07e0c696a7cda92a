"""Measures the editing of a source file: without speculation, with n-gram drafts, and with the file as `prediction`."""

import json
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import typer
from openai import OpenAI

from loadtests.models import DENSE_MODEL
from loadtests.report import LoadTestReport
from loadtests.server import Server

# Three short Python classes, each with an instruction. The text is fixed so that runs can be compared.
_EDITS = [json.loads(line) for line in Path(__file__).with_name("edits.jsonl").read_text().splitlines()]


def main(model: str = DENSE_MODEL, rounds: int = 2) -> None:
    report = LoadTestReport("edit", f"measured through HTTP on {model}, one greedy stream, after its prompt was cached")
    seconds = defaultdict[str, float](float)  # by contender
    responses = defaultdict[str, list[Any]](list)  # by contender
    outputs = defaultdict[str, set[str]](set)  # by instruction
    with Server(model) as server:
        create = OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create
        for index, edit in enumerate(_EDITS * rounds):
            file = edit["file"]
            instruction = edit["instruction"]
            prompt = f"```python\n{file}```\n{instruction}. Answer with the whole code, and change nothing else."
            request: dict[str, Any] = {
                "model": model,
                "messages": [{"role": "user", "content": prompt}],
                "temperature": 0,
            }
            create(**request, max_tokens=1)  # puts the prompt in the prefix cache
            extra_bodies = {
                "off": {"speculation": {"max_depth": 0}},
                "n-gram drafter": {},
                "prediction": {"prediction": {"type": "content", "content": file}},
            }
            for name in reversed(extra_bodies) if index % 2 else extra_bodies:
                began = time.perf_counter()
                answer = create(**request, max_tokens=300, extra_body=extra_bodies[name])
                seconds[name] += time.perf_counter() - began
                outputs[instruction].add(answer.choices[0].message.content)
                responses[name].append(json.loads(answer.model_dump_json()))
    for name, answers in responses.items():
        acceptance_length = statistics.mean(answer["speculation"]["acceptance_length"] for answer in answers)
        speed = sum(answer["usage"]["completion_tokens"] for answer in answers) / seconds[name]
        speedup = seconds["off"] / seconds[name]
        report.note(name, {"tokens a second": speed, "times off": speedup, "a step": acceptance_length})
    report.note("usage", [answer["usage"]["completion_tokens_details"] for answer in responses["prediction"][:3]])
    all_same = all(len(each) == 1 for each in outputs.values())
    report.check("the same answers", all_same, all_same)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
