"""Detects, from a model's chat template, the tags in which the model writes reasoning and tool calls.

A tag such as `<tool_call>` is often a token of its own. The model can also spell the same characters with ordinary
tokens, and then they are only text. To keep the two apart, the parser reads *marked text*, in which each tag token is
replaced by a one-character *marker*. A tag that has no token appears in marked text as its usual spelling.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Self

THINK = "<think>"
END_THINK = "</think>"

# Qwen and Laguna put these around each tool call.
CALL = "<tool_call>"
END_CALL = "</tool_call>"

# granite puts this before a JSON list of tool calls.
GRANITE_CALLS = "<|tool_call|>"

# Qwen's XML format.
FUNCTION = "<function="
END_FUNCTION = "</function>"
PARAMETER = "<parameter="
END_PARAMETER = "</parameter>"

# Laguna's arguments.
KEY = "<arg_key>"
END_KEY = "</arg_key>"
VALUE = "<arg_value>"
END_VALUE = "</arg_value>"

# Kimi.
SECTION = "<|tool_calls_section_begin|>"
END_SECTION = "<|tool_calls_section_end|>"
KIMI_CALL = "<|tool_call_begin|>"
KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"
END_KIMI_CALL = "<|tool_call_end|>"

# DeepSeek-V3.1, whose five tags have the same parts as Kimi's.
DEEPSEEK_TAGS = tuple(
    "<\uff5ctool\u2581" + name.replace(" ", "\u2581") + "\uff5c>"
    for name in ("calls begin", "calls end", "call begin", "sep", "call end")
)

# DeepSeek-V3.2 has this token inside each of its tags.
DSML = "\uff5cDSML\uff5c"


class InvokeTags(NamedTuple):
    """The XML of MiniMax-M2 and DeepSeek-V3.2. `invoke` and `parameter` are each followed by a name, in quotes."""

    section: str
    end_section: str
    invoke: str
    end_invoke: str
    parameter: str
    end_parameter: str

    @classmethod
    def of(cls, section: str, prefix: str = "") -> Self:
        invoke = (f"<{prefix}invoke name=", f"</{prefix}invoke>")
        parameter = (f"<{prefix}parameter name=", f"</{prefix}parameter>")
        return cls(f"<{prefix}{section}>", f"</{prefix}{section}>", *invoke, *parameter)


MINIMAX_TAGS = InvokeTags.of("minimax:tool_call")
DSML_TAGS = InvokeTags.of("function_calls", prefix=DSML)

# Llama 3.1 to 3.3 answer with a bare JSON call, which may follow this.
PYTHON_TAG = "<|python_tag|>"

# Mistral puts this before a JSON list of calls or, in newer models, before each call's name.
MISTRAL_CALLS = "[TOOL_CALLS]"
MISTRAL_CALL_ID = "[CALL_ID]"
MISTRAL_ARGUMENTS = "[ARGS]"

# Harmony, the format of gpt-oss. An answer is a series of messages, each with a header that ends at MESSAGE.
START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
HARMONY_STOPS = ("<|return|>", "<|call|>")

# The template variables that turn reasoning on or off, or set its effort.
_REASONING_VARIABLE = re.compile(r"\b(reasoning_effort|enable_thinking|(?<![.\w])thinking(?= is defined))\b")
# Markers are lone surrogates, which never occur in decoded text.
_FIRST_MARKER_CODE_POINT = 0xD800


class ToolCallFormat(Enum):
    """The ways in which models write tool calls. Each value is the format's tags.

    A model has the first format here that its chat template shows, so the order matters.
    """

    HARMONY = (CHANNEL, START, CONSTRAIN, MESSAGE, END)
    KIMI = (SECTION, END_SECTION, KIMI_CALL, KIMI_ARGUMENTS, END_KIMI_CALL)
    MINIMAX = tuple(MINIMAX_TAGS)
    DEEPSEEK_DSML = (DSML,)
    LAGUNA = (KEY, END_KEY, VALUE, END_VALUE, CALL, END_CALL)
    QWEN_XML = (FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER, CALL, END_CALL)
    GRANITE = (GRANITE_CALLS, CALL)
    QWEN_JSON = (CALL, END_CALL)
    DEEPSEEK = DEEPSEEK_TAGS
    MISTRAL = (MISTRAL_ARGUMENTS, MISTRAL_CALLS, MISTRAL_CALL_ID)
    MISTRAL_JSON = (MISTRAL_CALLS,)
    LLAMA = (PYTHON_TAG,)

    def is_in(self, template: str) -> bool:
        """Other formats share the first tag of some of these."""
        match self:
            case ToolCallFormat.QWEN_XML:
                return all(tag in template for tag in (FUNCTION, PARAMETER, CALL))
            case ToolCallFormat.DEEPSEEK:  # V3 and R1 put their arguments in a code fence
                return self.value[0] in template and "```json" not in template
            case ToolCallFormat.DEEPSEEK_DSML:  # V4 has another name for the section
                return DSML in template and "function_calls" in template
            case ToolCallFormat.LLAMA:
                return '{"name": function name, "parameters"' in template
            case _:
                return self.value[0] in template


class ParserState(Enum):
    """The state in which the prompt leaves the model's answer."""

    UNDECIDED = auto()  # the model may open a reasoning section, or go straight to its content
    REASONING = auto()  # the chat template has already opened the reasoning section
    CONTENT = auto()  # the reasoning section is closed, or the model doesn't reason


@dataclass(frozen=True)
class Tool:
    """A function that the model may call, as the parser and the grammar need it."""

    name: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool = False  # whether a grammar holds the arguments to that schema


@dataclass(frozen=True)
class ParserOptions:
    """What one answer may contain. The parser and the grammar both follow it."""

    initial_state: ParserState
    tools: dict[str, Tool] = field(default_factory=dict)  # those that may be called, by name
    tool_call_required: bool = False
    single_tool_call: bool = False  # the answer ends after its first tool call
    continues_message: bool = False  # the prompt ends inside the answer, so leading whitespace is part of it


class ChatFormat:
    """What a chat template shows about its model's reasoning and tool calls."""

    def __init__(self, template: str, control_tokens: Mapping[str, int]) -> None:
        """`control_tokens` maps the spelling of each of the tokenizer's control tokens to its id."""
        self.tool_call_format = next((each for each in ToolCallFormat if each.is_in(template)), None)
        self.has_think_tags = END_THINK in template or THINK in template
        self.reads_tools = bool(re.search(r"\btools\b", template))
        # DeepSeek leaves it to the server to describe the tools in the system prompt.
        is_deepseek = self.tool_call_format is ToolCallFormat.DEEPSEEK
        self.renders_tools = bool(self.tool_call_format and self.reads_tools) or is_deepseek
        self.takes_typescript_tools = "tools_ts_str" in template
        self.takes_arguments_as_text = is_deepseek and "tojson" not in template
        self.ends_with_newline = "</assistant>" in template  # Laguna writes one before that tag
        self.renders_tool_calls = "tool_calls" in template  # those of earlier assistant messages
        self.reasoning_variables = frozenset(_REASONING_VARIABLE.findall(template))
        self.renders_documents = bool(re.search(r"\bdocuments\b", template))
        self.quoted_words = frozenset(re.findall(r"""['"](\w+)['"]""", template))

        tags: list[str] = list(self.tool_call_format.value) if self.tool_call_format else []
        if self.has_think_tags:
            tags += [THINK, END_THINK]
        self.tag_tokens = {tag: control_tokens[tag] for tag in tags if tag in control_tokens}
        self._marker_by_tag = {tag: chr(_FIRST_MARKER_CODE_POINT + index) for index, tag in enumerate(self.tag_tokens)}
        self.marker_by_token = {self.tag_tokens[tag]: marker for tag, marker in self._marker_by_tag.items()}
        self._tag_by_code_point = {ord(marker): tag for tag, marker in self._marker_by_tag.items()}

    @property
    def has_reasoning(self) -> bool:
        return self.has_think_tags or self.tool_call_format is ToolCallFormat.HARMONY

    @property
    def header_boundaries(self) -> dict[int, bool]:
        """Maps each token that opens a Harmony message header to True, and the one that closes it to False.

        Clients never see a header, so stop strings must not match inside one.
        """
        boundaries = {START: True, CHANNEL: True, MESSAGE: False}
        return {self.tag_tokens[tag]: opens for tag, opens in boundaries.items() if tag in self.tag_tokens}

    @property
    def invoke_tags(self) -> InvokeTags | None:
        by_format = {ToolCallFormat.MINIMAX: MINIMAX_TAGS, ToolCallFormat.DEEPSEEK_DSML: DSML_TAGS}
        return by_format.get(self.tool_call_format) if self.tool_call_format else None

    @property
    def tool_call_openers(self) -> tuple[str, ...]:
        """The tags with which tool calls can begin."""
        if self.invoke_tags:
            return (self.invoke_tags.section,)
        match self.tool_call_format:
            case None:
                return ()
            case ToolCallFormat.KIMI | ToolCallFormat.DEEPSEEK | ToolCallFormat.LLAMA:
                return (self.tool_call_format.value[0],)
            case ToolCallFormat.MISTRAL | ToolCallFormat.MISTRAL_JSON:
                return (MISTRAL_CALLS,)
            case ToolCallFormat.GRANITE:  # its template asks for its own token, but it often spells Qwen's tag
                return (GRANITE_CALLS, CALL)
            case _:
                return (CALL,)

    def marker(self, tag: str) -> str:
        """Returns a tag as it appears in marked text: its spelling, with a marker for any token in it."""
        return self._marker_by_tag.get(tag) or self.to_marked(tag)

    def to_marked(self, text: str) -> str:
        """Replaces the spelling of every tag that has a token with its marker."""
        for tag, marker in self._marker_by_tag.items():
            text = text.replace(tag, marker)
        return text

    def from_marked(self, marked_text: str) -> str:
        """Replaces every marker with the spelling of its tag."""
        return marked_text.translate(self._tag_by_code_point)

    def initial_state(self, prompt_end: str) -> ParserState:
        """Finds the parser's first state from the end of the prompt, decoded with its special tokens."""
        if self.tool_call_format is ToolCallFormat.HARMONY:
            return ParserState.UNDECIDED if prompt_end.endswith("assistant") else ParserState.CONTENT
        if not self.has_think_tags or prompt_end.rstrip().endswith(END_THINK):
            return ParserState.CONTENT
        if prompt_end.rstrip().endswith(THINK):
            return ParserState.REASONING
        return ParserState.UNDECIDED
