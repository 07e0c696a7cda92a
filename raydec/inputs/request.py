"""A request before and after input processing.

Every wire format, and the Python API, builds a `GenerationRequest`. `InputProcessor` turns it into a
`ProcessedRequest`, from which the caller makes one `EngineRequest` for each choice.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raydec.core.errors import RequestError
from raydec.core.request import EngineRequest
from raydec.core.routing.caller import DEFAULT_CALLER, Caller
from raydec.core.sampling import SamplingParams
from raydec.inputs.tools import ToolChoice, ToolDefinition
from raydec.text.parsers.chat_format import ParserOptions
from raydec.text.parsers.grammar import OutputFormat
from raydec.text.parsers.history import TemplateMessage

# The most choices that one request may ask for, over all of its prompts.
MAX_CHOICES = 128
MAX_MESSAGES = 20_000


@dataclass(frozen=True)
class ChatInput:
    """A conversation, which the chat template turns into one prompt."""

    messages: list[TemplateMessage]
    tools: list[ToolDefinition] = field(default_factory=list)  # those that the prompt shows to the model
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    reasoning_effort: str | None = None  # as `ReasoningEfforts` takes it
    template_variables: dict[str, Any] = field(default_factory=dict)
    documents: list[dict[str, Any]] = field(default_factory=list)  # for a template that grounds its answer in them
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # the answer goes on from the last message's end
    parse_output: bool = True  # whether reasoning and tool calls are separated from the answer's content

    @property
    def callable_tools(self) -> list[ToolDefinition]:
        """The tools that the answer may call."""
        if self.tool_choice.names is None:
            return self.tools
        by_name = {tool.name: tool for tool in self.tools}
        return [by_name[name] for name in dict.fromkeys(self.tool_choice.names)]

    @property
    def enforces_tool_calls(self) -> bool:
        """Whether a grammar must hold the model to the tool choice, or to a strict tool's schema."""
        tools = self.callable_tools
        is_subset = 0 < len(tools) < len(self.tools)
        return self.tool_choice.required or is_subset or any(tool.strict for tool in tools)

    @property
    def forbids_tool_calls(self) -> bool:
        """Whether the prompt shows tools of which none may be called. They stay, to keep the cached prefix."""
        return bool(self.tools) and not self.callable_tools


@dataclass(frozen=True)
class CompletionInput:
    """Prompts for the model to continue, without the chat template."""

    prompts: list[str | list[int]]  # each is text, or token ids
    suffix: str = ""  # if set, the model fills in the text between each prompt and this
    add_special_tokens: bool = True  # whether the tokenizer adds its BOS to text


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """What a client asks the model to generate, in terms that belong to no wire format."""

    id: str
    input: ChatInput | CompletionInput
    sampling: SamplingParams
    unset_sampling: tuple[str, ...] = ()  # the options that the client left to the model's own defaults
    n: int = 1  # choices for each prompt
    output_format: OutputFormat | None = None
    prediction: str | None = None  # text that the client expects as the output, which serves as a draft
    score_prompt: bool = False  # whether to return the logprobs of the prompt's own tokens
    max_depth: int | None = None  # a cap on the draft depth; 0 turns speculation off
    drafter: str | None = None
    cache_salt: str = ""  # only requests with the same one share cached prefixes and earlier answers
    learn: bool | None = None  # whether a drafter may learn from it; by default, only if it has no salt
    priority: int = 0  # lower goes first
    deadline_seconds: float | None = None
    warnings: tuple[str, ...] = ()  # each tells the client of something in the request that has no effect

    # The client's names for the fields that held the prompt and the output format, for errors to name.
    prompt_field: str = "prompt"
    output_format_field: str = "output_format"
    # An error that the wire format found in the prediction or the output format. Clients are told of a fault in the
    # prompt first, so the input processor raises this only once the prompt has passed.
    deferred_error: RequestError | None = None

    @property
    def needs_grammar(self) -> bool:
        if self.output_format or not isinstance(self.input, ChatInput):
            return bool(self.output_format)
        may_stop_early = not (self.sampling.min_tokens or self.sampling.ignore_eos)
        return self.input.enforces_tool_calls or (self.input.forbids_tool_calls and may_stop_early)


@dataclass(frozen=True)
class ProcessedRequest:
    """A request that has been tokenised, and checked against the model.

    Its choices are numbered prompt by prompt, `n` to each. Fields that `GenerationRequest` also has mean the same here.
    """

    id: str
    operation: str  # its `gen_ai.operation.name` in traces: "chat" or "text_completion"
    prompts: list[tuple[list[int], SamplingParams]]  # each prompt's tokens, and its resolved sampling parameters
    n: int
    max_depth: int | None
    priority: int
    deadline_seconds: float | None
    headers: Mapping[str, str]  # the HTTP headers that carry the trace context and the client's request id
    drafter: str | None = None
    cache_salt: bytes = b""  # a digest, or empty
    learn: bool = True
    parser_options: ParserOptions | None = None  # None if the output is not parsed for reasoning or tool calls
    grammar: str | None = None  # in llguidance's Lark
    prediction: list[int] = field(default_factory=list)
    score_prompt: bool = False
    continues_prompt: bool = True  # false where the output starts a text of its own, as a chat message does
    caller: Caller = DEFAULT_CALLER
    warnings: tuple[str, ...] = ()
    created_at: int = field(default_factory=lambda: int(time.time()))  # in seconds since the epoch

    def engine_requests(self) -> list[EngineRequest]:
        """Returns one for each choice. All have this request's id, and no drafter or draft depth has been chosen."""
        return [
            EngineRequest(
                id=self.id,
                prompt=prompt,
                sampling=sampling,
                choice=choice,
                priority=self.priority,
                cache_salt=self.cache_salt,
                learn=self.learn,
                grammar=self.grammar,
                prediction=self.prediction,
                return_prompt_logprobs=self.score_prompt,
            )
            for prompt, sampling in self.prompts
            for choice in range(self.n)
        ]

    def detokenizer_context(self, prompt: list[int]) -> list[int]:
        """Returns the tokens to decode the output after. They decide, for one, whether it keeps a leading space."""
        return prompt if self.continues_prompt else []
