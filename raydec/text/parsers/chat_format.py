"""Which markup a model speaks, as its chat template shows it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
GRANITE_CALLS = "<|tool_call|>"
FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER = "<function=", "</function>", "<parameter=", "</parameter>"
KEY, END_KEY, VALUE, END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
SECTION, END_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
KIMI_CALL, KIMI_ARGUMENTS, END_KIMI_CALL = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
HARMONY_STOPS = ("<|return|>", "<|call|>")
_SWITCHES = re.compile(r"\b(reasoning_effort|enable_thinking|(?<![.\w])thinking(?= is defined))\b")  # for reasoning
_FIRST_MARK = 0xD800  # no decoded text holds a lone surrogate, so one can stand for a token


class ToolCallFormat(Enum):
    """Each with its tags. The first gives it away in a template, and they are tried in this order."""

    HARMONY = (CHANNEL, START, CONSTRAIN, MESSAGE, END)
    KIMI = (SECTION, END_SECTION, KIMI_CALL, KIMI_ARGUMENTS, END_KIMI_CALL)
    LAGUNA = (KEY, END_KEY, VALUE, END_VALUE, CALL, END_CALL)
    QWEN_XML = (FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER, CALL, END_CALL)
    GRANITE = (GRANITE_CALLS, CALL)
    QWEN_JSON = (CALL, END_CALL)


class ParserState(Enum):
    """Where the prompt leaves the answer."""

    FRESH = "it may begin to reason"
    REASONING = "the template has opened its reasoning"
    CONTENT = "its reasoning is over, or it has none"


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool = False


@dataclass(frozen=True)
class ParserOptions:
    """What one answer may hold."""

    opening: ParserState
    tools: dict[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    one_call: bool = False
    narrowed: bool = False  # the prompt shows more tools than these


class ChatFormat:
    def __init__(self, template: str, controls: Mapping[str, int]) -> None:
        self.dialect = next((dialect for dialect in ToolCallFormat if dialect.value[0] in template), None)
        self.thinks = END_THINK in template or THINK in template
        self.takes_tools = bool(self.dialect and re.search(r"\btools\b", template))
        self.replays_calls = "tool_calls" in template
        self.variables = frozenset(_SWITCHES.findall(template))
        tags = [*(self.dialect.value if self.dialect else ()), *((THINK, END_THINK) if self.thinks else ())]
        self.tokens = {tag: controls[tag] for tag in tags if tag in controls}
        self._marks = {tag: chr(_FIRST_MARK + index) for index, tag in enumerate(self.tokens)}
        self.marks = {self.tokens[tag]: mark for tag, mark in self._marks.items()}  # by token
        self._spellings = {ord(mark): tag for tag, mark in self._marks.items()}

    @property
    def reasons(self) -> bool:
        return self.thinks or self.dialect is ToolCallFormat.HARMONY

    @property
    def header_edges(self) -> dict[int, bool]:
        """Tokens that open a header, or close one. No client sees its words, so no stop string may match them."""
        edges = {START: True, CHANNEL: True, MESSAGE: False}
        return {self.tokens[tag]: opens for tag, opens in edges.items() if tag in self.tokens}

    @property
    def call_openers(self) -> tuple[str, ...]:
        """granite is told to write its token, and often spells Qwen's tag instead."""
        special = {ToolCallFormat.KIMI: (SECTION,), ToolCallFormat.GRANITE: (GRANITE_CALLS, CALL)}
        return special.get(self.dialect, (CALL,)) if self.dialect else ()

    def mark(self, tag: str) -> str:
        """How a tag looks in marked text. One that has a token counts only as that token."""
        return self._marks.get(tag, tag)

    def marked(self, text: str) -> str:
        for tag, mark in self._marks.items():
            text = text.replace(tag, mark)
        return text

    def spelt(self, marked: str) -> str:
        return marked.translate(self._spellings)

    def opening(self, prompt_end: str) -> ParserState:
        """From the prompt's last few tokens, spelt out."""
        if self.dialect is ToolCallFormat.HARMONY:
            return ParserState.FRESH if prompt_end.endswith("assistant") else ParserState.CONTENT
        if self.thinks and prompt_end.rstrip().endswith(THINK):
            return ParserState.REASONING
        return ParserState.FRESH if self.thinks and not prompt_end.rstrip().endswith(END_THINK) else ParserState.CONTENT
