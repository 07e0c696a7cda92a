"""Prompts to measure with, by workload: the built-in ones, or a user's file."""

import itertools
from pathlib import Path
from typing import Any

from raydec.core.errors import SetupError
from raydec.text.prompt_files import by_name, read_rows

Chat = list[dict[str, Any]]
Workloads = dict[str, list[Chat]]

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
MIXED = "mixed"
_PROMPT_KEYS = ("messages", "prompt", "question", "turns", "text")


def _entry(value: Any, where: str) -> tuple[str, Chat]:
    if isinstance(value, ValueError):
        raise SetupError(f"{where}: {value}")
    fields = by_name(value) if isinstance(value, dict) else {"text": value}
    prompt = next((fields[key] for key in _PROMPT_KEYS if fields.get(key)), None)
    if isinstance(prompt, list) and isinstance(prompt[0], str):
        prompt = prompt[0]  # the first turn
    if isinstance(prompt, str) and prompt.strip():
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not all(isinstance(message, dict) and "role" in message for message in prompt):
        raise SetupError(f"{where}: no prompt here; give text, or an object with one of {', '.join(_PROMPT_KEYS)}")
    return str(fields.get("workload") or fields.get("category") or "").strip().lower() or "custom", prompt


def read_workloads(path: Path) -> Workloads:
    workloads: Workloads = {}
    for line, value in read_rows(path):
        name, chat = _entry(value, f"{path}, line {line}")
        workloads.setdefault(name, []).append(chat)
    if not workloads:
        raise SetupError(f"{path} holds no prompts")
    return workloads


def select(workloads: Workloads, names: list[str]) -> Workloads:
    """All of them if none is named. `mixed` takes a prompt from each workload in turn."""
    turns = itertools.zip_longest(*workloads.values())
    known = {MIXED: [chat for turn in turns for chat in turn if chat]} | workloads
    names = [name.strip().lower() for name in names]
    if unknown := [name for name in names if name not in known]:
        raise SetupError(f"there is no workload {unknown[0]!r}; choose from {', '.join(known)}")
    return {name: known[name] for name in names or workloads}
