"""Runs guidellm and lm-eval, unmodified, against a raydec server. lm-eval's scores must match transformers'.

They pin their own dependencies, so install them in a separate environment: `pip install guidellm 'lm-eval[api,hf]'`.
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
from loadtests.report import LoadTestReport
from loadtests.server import Server

_NUM_QUESTIONS = 40
_NUM_CHOICES = 4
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
    """Writes lm-eval's tasks and their data: additions that a small model gets only partly right."""
    with (folder / "sums.jsonl").open("w") as file:
        for index in range(_NUM_QUESTIONS):
            first = 1 + index % 7
            second = 1 + index // 4
            thing = _THINGS[index % len(_THINGS)]
            correct = index % _NUM_CHOICES
            choices = [f"{first + second + choice - correct} {thing}s" for choice in range(_NUM_CHOICES)]
            question = f"{first} {thing}s plus {second} {thing}s make"
            row = {"question": question, "choices": choices, "label": correct, "answer": choices[correct]}
            print(json.dumps(row), file=file)
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": file.name}}, "test_split": "test"}
    for name, task in _TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "doc_to_text": "question"} | data | task))


def _run_lm_eval(
    bin_folder: Path, tasks: Path, backend: str, arguments: str
) -> tuple[dict[str, float], dict[str, Any]]:
    """Runs lm-eval with one of its model backends. Returns the scores, and each task's raw responses."""
    command = [bin_folder / "lm_eval", "run", "--model", backend, "--model_args", arguments, "--tasks", *_TASKS]
    command += ["--include_path", tasks, "--device", "cpu", "--log_samples", "--output_path", tasks / backend]
    subprocess.run(list(map(str, command)), check=True)
    results = json.loads(next((tasks / backend).rglob("results_*.json")).read_text())["results"]
    scores = {
        f"{task} {entry['metric']}": results[task][f"{entry['metric']},none"]
        for task in _TASKS
        for entry in _TASKS[task]["metric_list"]
    }
    logs = {task: next((tasks / backend).rglob(f"samples_{task}_*.jsonl")).read_text().splitlines() for task in _TASKS}
    return scores, {task: [json.loads(line)["filtered_resps"] for line in lines] for task, lines in logs.items()}


def _run_guidellm(bin_folder: Path, server: Server, folder: Path) -> dict[str, int]:
    """Runs a short guidellm benchmark. Returns its request counts, and the mean output length."""
    command = [bin_folder / "guidellm", "run", "--backend", f"kind=openai_http,target={server.url}"]
    command += ["--profile", "kind=concurrent,streams=4", "--constraint", "kind=max_requests,count=16"]
    command += ["--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=32"]
    subprocess.run([*map(str, command), "--output", f"kind=json,path={folder / 'load.json'}"], check=True, cwd=folder)
    metrics = json.loads((folder / "load.json").read_text())["benchmarks"][0]["metrics"]
    return dict(metrics["request_totals"], output_tokens=metrics["output_token_count"]["successful"]["mean"])


def main(bin_folder: Path, model: str = SMALL_MODEL) -> None:
    """Run both clients. BIN_FOLDER is the bin folder of the environment that they are installed in."""
    report = LoadTestReport("outside-clients", f"measured on {model}, with speculation on")
    with Server(model) as server, tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_HUB_OFFLINE"] = "1"  # the server has fetched all that they need
        folder = Path(scratch)
        _write_tasks(folder)
        server_arguments = f"model={model},base_url={server.url}/v1/completions,num_concurrent=4"
        our_scores, our_responses = _run_lm_eval(bin_folder, folder, "local-completions", server_arguments)
        their_scores, their_responses = _run_lm_eval(bin_folder, folder, "hf", f"pretrained={model},dtype=float32")
        totals = _run_guidellm(bin_folder, server, folder)
    report.check("guidellm", totals, (totals["successful"], totals["errored"], totals["output_tokens"]) == (16, 0, 32))
    for name, score in our_scores.items():
        report.check(
            f"lm-eval {name}, and transformers'", [score, their_scores[name]], abs(score - their_scores[name]) < 1e-4
        )
    same_text = our_responses["write"] == their_responses["write"]
    report.check("the same generated text", same_text, same_text)
    gaps = [
        abs(float(our_choice[0]) - float(their_choice[0]))
        for our_row, their_row in zip(our_responses["choose"], their_responses["choose"], strict=True)
        for our_choice, their_choice in zip(our_row, their_row, strict=True)
    ]
    report.at_most("the largest gap in a log-likelihood", max(gaps), 1e-3)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
