"""Translates a request's reasoning effort into the variables of one chat template."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from raydec.core.errors import RequestError
from raydec.text.tokenizer import Tokenizer

_SCALE = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_LEVELS = ("low", "medium", "high")
_LEVEL_VARIABLE = "reasoning_effort"
REASONING_ON = "auto"  # at the template's own level


class ReasoningEfforts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def variables(self, effort: str | None) -> dict[str, Any]:
        """An effort is a hint. It becomes the template's nearest level, or its switch for thinking, or nothing."""
        effort = (effort or "default").lower()
        if effort == "default":
            return {}
        chat_format = self._tokenizer.chat_format
        switches = chat_format.reasoning_variables - {_LEVEL_VARIABLE}
        if effort == REASONING_ON:
            return dict.fromkeys(switches, True)
        if effort not in _SCALE:
            if self._levels and effort in chat_format.quoted_words:
                return {_LEVEL_VARIABLE: effort}
            raise RequestError("reasoning_effort", f"must be one of {', '.join(_SCALE)}")
        is_off = effort == "none" or (effort == "minimal" and not self._levels)
        variables: dict[str, Any] = dict.fromkeys(switches, not is_off)
        if self._levels and not (is_off and switches):
            highest_first = reversed(self._levels)  # so that a tie goes to the higher level
            variables[_LEVEL_VARIABLE] = min(highest_first, key=lambda it: abs(_SCALE.index(it) - _SCALE.index(effort)))
        return variables

    @cached_property
    def _levels(self) -> list[str]:
        """The levels that the template renders. gpt-oss's would print any word, so an unusual one must be quoted."""
        chat_format = self._tokenizer.chat_format
        levels = []
        for level in _SCALE if _LEVEL_VARIABLE in chat_format.reasoning_variables else ():
            if level in _USUAL_LEVELS or (level != "none" and level in chat_format.quoted_words):
                variables = dict.fromkeys(chat_format.reasoning_variables, True) | {_LEVEL_VARIABLE: level}
                with suppress(RequestError):
                    self._tokenizer.encode_chat([{"role": "user", "content": "a"}], variables)
                    levels.append(level)
        return levels
