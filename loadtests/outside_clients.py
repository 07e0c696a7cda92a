"""guidellm and lm-eval, unmodified, against a running server.

They pin their own dependencies, so give them an environment of their own: `pip install guidellm 'lm-eval[api,hf]'`.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import typer
import yaml

from loadtests.models import SMALL_MODEL
from loadtests.report import Report
from loadtests.server import Server

_THINGS = ["apple", "river", "candle", "window", "garden", "pencil", "violin", "harbour"]
_TASKS: dict[str, dict[str, Any]] = {
    "choose": {
        "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until", "doc_to_target": " {{answer}}", "metric_list": [{"metric": "exact_match"}],
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 16, "do_sample": False},
    },
    "read": {
        "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}} {{answer}}.",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}  # fmt: skip


def _write_tasks(folder: Path) -> None:
    """Sums that a small model gets only partly right."""
    with (folder / "sums.jsonl").open("w") as file:
        for at in range(40):
            first, second, thing = 1 + at % 7, 1 + at // 4, _THINGS[at % len(_THINGS)]
            choices = [f"{first + second + shift - at % 4} {thing}s" for shift in range(4)]
            question = f"{first} {thing}s plus {second} {thing}s make"
            row = {"question": question, "choices": choices, "label": at % 4, "answer": choices[at % 4]}
            print(json.dumps(row), file=file)
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": file.name}}, "test_split": "test"}
    for name, task in _TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "doc_to_text": "question"} | data | task))


def _evaluate(bin_folder: Path, tasks: Path, kind: str, arguments: str) -> tuple[dict[str, float], dict[str, Any]]:
    """The scores, and each task's raw responses."""
    command = [bin_folder / "lm_eval", "run", "--model", kind, "--model_args", arguments, "--tasks", *_TASKS]
    command += ["--include_path", tasks, "--device", "cpu", "--log_samples", "--output_path", tasks / kind]
    subprocess.run(list(map(str, command)), check=True)
    results = json.loads(next((tasks / kind).rglob("results_*.json")).read_text())["results"]
    scores = {
        f"{task} {m['metric']}": results[task][f"{m['metric']},none"]
        for task in _TASKS
        for m in _TASKS[task]["metric_list"]
    }
    logs = {task: next((tasks / kind).rglob(f"samples_{task}_*.jsonl")).read_text().splitlines() for task in _TASKS}
    return scores, {task: [json.loads(line)["filtered_resps"] for line in lines] for task, lines in logs.items()}


def _guidellm(bin_folder: Path, server: Server, folder: Path) -> dict[str, int]:
    command = [bin_folder / "guidellm", "run", "--backend", f"kind=openai_http,target={server.url}"]
    command += ["--profile", "kind=concurrent,streams=4", "--constraint", "kind=max_requests,count=16"]
    command += ["--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=32"]
    subprocess.run([*map(str, command), "--output", f"kind=json,path={folder / 'load.json'}"], check=True, cwd=folder)
    metrics = json.loads((folder / "load.json").read_text())["benchmarks"][0]["metrics"]
    return dict(metrics["request_totals"], output_tokens=metrics["output_token_count"]["successful"]["mean"])


def main(bin_folder: Path, model: str = SMALL_MODEL) -> None:
    report = Report("outside-clients", f"measured on {model}, with speculation on")
    with Server(model) as server, tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_HUB_OFFLINE"] = "1"  # the server has fetched all that they need
        _write_tasks(folder := Path(scratch))
        served = f"model={model},base_url={server.url}/v1/completions,num_concurrent=4"
        ours, our_responses = _evaluate(bin_folder, folder, "local-completions", served)
        theirs, their_responses = _evaluate(bin_folder, folder, "hf", f"pretrained={model},dtype=float32")
        totals = _guidellm(bin_folder, server, folder)
    report.check("guidellm", totals, (totals["successful"], totals["errored"], totals["output_tokens"]) == (16, 0, 32))
    for name, score in ours.items():
        report.check(f"lm-eval {name}, and transformers'", [score, theirs[name]], abs(score - theirs[name]) < 1e-4)
    same = our_responses["write"] == their_responses["write"]
    report.check("the same generated text", same, same)
    rows = zip(our_responses["choose"], their_responses["choose"], strict=True)
    gaps = [abs(float(a[0]) - float(b[0])) for pair in rows for a, b in zip(*pair, strict=True)]
    report.at_most("the largest gap in a log-likelihood", max(gaps), 1e-3)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
