"""How a setting is declared, and how a value from a flag, a config file or Python is converted and checked."""

import re
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any

from raydec.core.errors import SetupError

UNBOUNDED = 2**31  # the maximum of an integer setting that declares none; messages leave it out
_MAX_DIGITS = 19  # longer text is refused before `int` sees it, since `int` raises on thousands of digits
_MULTIPLIERS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}  # as vLLM reads them
_BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True, kw_only=True)
class SettingSpec:
    """One setting's type, default, help text and valid values."""

    default: Any
    value_type: type  # bool, int or str
    help: str
    minimum: int  # for an integer, inclusive
    maximum: int
    choices: tuple[str, ...]  # the only values of a text setting, or the words that an integer setting also takes
    secret: bool  # the value never appears in a repr or in an error message

    def convert(self, name: str, value: Any) -> Any:
        """Returns `value` as this setting's type. It may be given as text. Raises SetupError if it is not valid."""
        text = str(value).strip()
        word = text.lower()
        if word in self.choices:
            return word
        if self.value_type is bool and word in _BOOLEAN_WORDS:
            return _BOOLEAN_WORDS[word]
        if self.value_type is int and (scaled := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kKmM])", text, re.ASCII)):
            text = str(Fraction(scaled[1]) * _MULTIPLIERS[scaled[2]])
        if self.value_type is int and self._is_integer_in_range(text):
            return int(text)
        if self.value_type is str and not self.choices and text and not isinstance(value, bool | list | dict):
            return text
        given = "" if self.secret else f", not {value!r}"
        raise SetupError(f"{name} must be {' or '.join(self._describe_valid_values())}{given}")

    def _is_integer_in_range(self, text: str) -> bool:
        if not (text.isascii() and text.isdecimal() and len(text) <= _MAX_DIGITS):
            return False
        return self.minimum <= int(text) <= self.maximum

    def _describe_valid_values(self) -> list[str]:
        if self.value_type is bool:
            return ["true", "false"]
        if self.value_type is str:
            return list(self.choices) or ["text"]
        if self.maximum == UNBOUNDED:
            return [*self.choices, f"an integer of at least {self.minimum}"]
        return [*self.choices, f"an integer from {self.minimum} to {self.maximum}"]


def setting(
    value_type: type,
    *,
    default: Any,
    help: str,
    minimum: int = 1,
    maximum: int = UNBOUNDED,
    choices: tuple[str, ...] = (),
    secret: bool = False,
) -> Any:
    """Declares a field of a settings dataclass. `SettingSpec` explains the arguments."""
    spec = SettingSpec(
        default=default,
        value_type=value_type,
        help=help,
        minimum=minimum,
        maximum=maximum,
        choices=choices,
        secret=secret,
    )
    return field(default=default, metadata={"spec": spec}, repr=not secret)


def setting_specs(settings_class: type) -> dict[str, SettingSpec]:
    """Returns the spec of each setting of a settings dataclass, by name, in the order of declaration."""
    return {each.name: each.metadata["spec"] for each in fields(settings_class)}
