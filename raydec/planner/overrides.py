"""Numeric dataclass fields that a user can override on the command line, as NAME=VALUE."""

import difflib
import math
import re
from collections.abc import Iterable
from dataclasses import MISSING, Field, field, fields
from typing import Any

from raydec.core.errors import SetupError

# A comma separates two overrides only before a name, so that "7,700" is reported whole as a bad number.
_SEPARATOR = re.compile(r",(?=\s*[A-Za-z])")


def overridable(help_text: str, default: Any = MISSING, *, low: float = 0.0, high: float = 1e9) -> Any:
    """Declares a dataclass field that the user can set to any value from `low` to `high`, inclusive."""
    return field(default=default, metadata={"help": help_text, "low": low, "high": high})


def overridable_fields(dataclass_type: Any) -> dict[str, Field[Any]]:
    """Returns the fields that were declared with `overridable`, by name."""
    return {each.name: each for each in fields(dataclass_type) if each.metadata}


def _parse_value(declared: Field[Any], text: str) -> float:
    is_integer = declared.type is int
    low = declared.metadata["low"]
    high = declared.metadata["high"]
    try:
        value = int(text) if is_integer else float(text)
    except ValueError:
        value = math.nan  # fails the range check below
    if not low <= value <= high:
        expected = "an integer" if is_integer else "a number"
        raise SetupError(f"{declared.name} must be {expected} from {low:g} to {high:g}, not {text!r:.40}")
    return value


def parse_overrides(dataclass_type: Any, entries: Iterable[str]) -> dict[str, Any]:
    """Parses overrides into keyword arguments for `dataclass_type`.

    Each entry is one NAME=VALUE, or several separated by commas. An unknown name or a value out of range
    raises SetupError.
    """
    known = overridable_fields(dataclass_type)
    overrides: dict[str, Any] = {}
    for entry in entries:
        for assignment in _SEPARATOR.split(entry.strip(" ,")):
            name, _, text = assignment.partition("=")
            name = name.strip().lower().replace("-", "_")
            if name not in known:
                nearest = difflib.get_close_matches(name, known, n=1)
                hint = f"did you mean {nearest[0]}?" if nearest else f"the names are {', '.join(known)}"
                raise SetupError(f"unknown name {name!r:.80}: {hint}")
            overrides[name] = _parse_value(known[name], text.strip())
    return overrides
