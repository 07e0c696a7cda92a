"""Numbers with a name, a range and a meaning, which a user changes as NAME=VALUE."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import MISSING, Field, field, fields
from typing import Any

from raydec.core.errors import SetupError


def figure(about: str, default: Any = MISSING, low: float = 0.0, high: float = 1e9) -> Any:
    return field(default=default, metadata={"help": about, "low": low, "high": high})


def figures_of(kind: Any) -> dict[str, Field[Any]]:
    return {each.name: each for each in fields(kind) if each.metadata}


def parse_figures(kind: Any, entries: Iterable[str]) -> dict[str, Any]:
    """Each entry is NAME=VALUE, or several with commas between."""
    known, numbers = figures_of(kind), dict[str, Any]()
    for pair in (pair for entry in entries for pair in re.split(r",(?=\s*[A-Za-z])", entry.strip(" ,"))):
        name, _, text = map(str.strip, pair.partition("="))
        if (name := name.lower().replace("-", "_")) not in known:
            nearest = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"they are {', '.join(known)}"
            raise SetupError(f"unknown figure {name!r:.80}: {hint}")
        whole, rule = known[name].type is int, known[name].metadata
        try:
            numbers[name] = int(text) if whole else float(text)
        except ValueError:
            numbers[name] = float("nan")
        if not rule["low"] <= numbers[name] <= rule["high"]:
            wanted = "an integer" if whole else "a number"
            raise SetupError(f"{name} must be {wanted} from {rule['low']:g} to {rule['high']:g}, not {text!r:.40}")
    return numbers
