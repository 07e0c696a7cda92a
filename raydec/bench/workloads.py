"""Reads the prompts of a benchmark, grouped into named workloads, from the built-in file or a user's."""

import itertools
from pathlib import Path
from typing import Any

from raydec.core.errors import SetupError
from raydec.text.prompt_files import normalize_keys, read_rows

Chat = list[dict[str, Any]]  # OpenAI-style messages
Workloads = dict[str, list[Chat]]  # each workload's prompts, by its name

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")
MIXED = "mixed"  # the workload that interleaves all of the others
_DEFAULT_WORKLOAD = "custom"  # for a prompt that names none
_PROMPT_KEYS = ("messages", "prompt", "question", "turns", "text")  # a row's prompt is under the first that it has


def _parse_row(row: Any, location: str) -> tuple[str, Chat]:
    """Returns a row's workload and its prompt. `location` names the file and the line, for errors."""
    if isinstance(row, ValueError):  # stands for a row that couldn't be parsed
        raise SetupError(f"{location}: {row}")
    fields = normalize_keys(row) if isinstance(row, dict) else {"text": row}
    prompt = next((fields[key] for key in _PROMPT_KEYS if fields.get(key)), None)
    if isinstance(prompt, list) and isinstance(prompt[0], str):
        prompt = prompt[0]  # of a list of the user's turns, only the first is used
    if isinstance(prompt, str) and prompt.strip():
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not all(isinstance(message, dict) and "role" in message for message in prompt):
        raise SetupError(f"{location}: no prompt here; give text, or an object with one of {', '.join(_PROMPT_KEYS)}")
    workload = str(fields.get("workload") or fields.get("category") or "").strip().lower()
    return workload or _DEFAULT_WORKLOAD, prompt


def read_workloads(path: Path) -> Workloads:
    """Reads a prompt file, and groups its prompts by their `workload` or `category` field."""
    workloads: Workloads = {}
    for line, row in read_rows(path):
        name, chat = _parse_row(row, f"{path}, line {line}")
        workloads.setdefault(name, []).append(chat)
    if not workloads:
        raise SetupError(f"{path} holds no prompts")
    return workloads


def select_workloads(workloads: Workloads, names: list[str]) -> Workloads:
    """Returns the named workloads, or all if none is named. The name `mixed` gives all prompts, interleaved."""
    interleaved = [chat for group in itertools.zip_longest(*workloads.values()) for chat in group if chat]
    known = {MIXED: interleaved} | workloads
    names = [name.strip().lower() for name in names]
    if unknown := [name for name in names if name not in known]:
        raise SetupError(f"there is no workload {unknown[0]!r}; choose from {', '.join(known)}")
    return {name: known[name] for name in names or workloads}
