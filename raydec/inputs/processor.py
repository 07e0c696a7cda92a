"""Turns a request into engine input: applies the chat template, tokenises, and compiles any grammar."""

from dataclasses import replace
from functools import partial
from typing import Any

from raydec.core.errors import RequestError
from raydec.core.request import RequestLimits
from raydec.core.sampling import SamplingParams
from raydec.core.scheduling.prefix_index import salt_digest
from raydec.inputs.request import ChatInput, CompletionInput, GenerationRequest, ProcessedRequest
from raydec.inputs.tools import check_schema_size
from raydec.text.grammar_compiler import GrammarCompiler
from raydec.text.parsers.chat_format import ChatFormat, ParserOptions, ParserState
from raydec.text.parsers.grammar import OutputFormat, write_grammar
from raydec.text.tokenizer import Tokenizer

_REASONING_EFFORTS = ("low", "medium", "high")
# How much of a prompt's end is decoded to see whether the template has opened or closed the reasoning section.
_PROMPT_END_TOKENS = 12
# `tokenize` accepts this many times the context length, so that a client can measure a text that it must shorten.
_TOKENIZE_MAX_CONTEXTS = 8

# A long text is measured by tokenising ever longer prefixes of it. The first has this many characters for each token
# that is allowed, and each later one is this many times longer.
_FIRST_PREFIX_CHARS_PER_TOKEN = 8
_PREFIX_GROWTH_FACTOR = 4
# Cutting a text can split its last token into several, so a prefix may be over the limit by this much.
_PREFIX_SLACK_TOKENS = 64


class InputProcessor:
    """Checks requests against one model, and tokenises them. It is thread-safe, and raises RequestError."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        limits: RequestLimits,
        grammars: GrammarCompiler | None = None,
        *,
        screen_prompts: bool = True,
    ) -> None:
        """`grammars` is needed only for requests with an output format or enforced tool calls.

        With `screen_prompts`, a prompt is refused before it is tokenised if its text is far too long, or if it has tool
        calls that the chat template would drop. Without it, messages reach the template whatever their shape.
        """
        self.tokenizer = tokenizer
        self.limits = limits
        self._grammars = grammars
        self._screen_prompts = screen_prompts

    def process(self, request: GenerationRequest) -> ProcessedRequest:
        """Checks the prompt, the prediction and the grammar, in that order.

        If `request.needs_grammar`, this blocks until the grammar has compiled, which can take seconds.
        """
        if isinstance(request.input, ChatInput):
            tokens = self._encode_chat(request.input)
            prompts = [(tokens, self.limits.resolve_sampling(tokens, request.sampling, request.prompt_field))]
            parser_options = self._parser_options(request.input, tokens)
        else:
            prompts = [self._process_prompt(prompt, request.input, request) for prompt in request.input.prompts]
            parser_options = None
        prediction = self._encode_prediction(request.prediction)
        if request.deferred_error:
            raise request.deferred_error
        grammar = self._build_grammar(request, parser_options) if request.needs_grammar else None

        is_chat = isinstance(request.input, ChatInput)
        return ProcessedRequest(
            id=request.id,
            operation="chat" if is_chat else "text_completion",
            prompts=prompts,
            n=request.n,
            max_depth=request.max_depth,
            priority=request.priority,
            deadline_seconds=request.deadline_seconds,
            headers={},
            drafter=request.drafter,
            cache_salt=salt_digest(request.cache_salt),
            learn=not request.cache_salt if request.learn is None else request.learn,
            parser_options=parser_options,
            grammar=grammar,
            prediction=prediction,
            score_prompt=request.score_prompt,
            continues_prompt=not is_chat,
        )

    def tokenize(self, prompt: str | ChatInput, add_special_tokens: bool = True) -> list[int]:
        """Returns a prompt's tokens, even if they don't fit the context. `add_special_tokens` applies only to text."""
        if isinstance(prompt, ChatInput):
            return self._encode_chat(prompt, _TOKENIZE_MAX_CONTEXTS)
        self._check_length("prompt", prompt, _TOKENIZE_MAX_CONTEXTS)
        return self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)

    def detokenize(self, tokens: list[int]) -> str:
        """Returns the text of a client's token ids, with the special tokens spelled out."""
        if len(tokens) > self.limits.max_model_len:
            raise RequestError("tokens", f"are more than the context of {self.limits.max_model_len}")
        self.limits.check_tokens("tokens", tokens)
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def _process_prompt(
        self, prompt: str | list[int], completion: CompletionInput, request: GenerationRequest
    ) -> tuple[list[int], SamplingParams]:
        """Returns the tokens and the resolved sampling parameters of one of a completion's prompts."""
        sampling = request.sampling
        if isinstance(prompt, str) and self._screen_prompts:
            self._check_length(request.prompt_field, prompt + completion.suffix)

        if not isinstance(prompt, str):
            if completion.suffix:
                raise RequestError("suffix", "needs a prompt that is text")
            tokens = prompt
        elif completion.suffix:
            tokens, stop_tokens = self.tokenizer.encode_infill(prompt, completion.suffix)
            sampling = replace(sampling, stop_token_ids=[*sampling.stop_token_ids, *stop_tokens])
        elif prompt:
            tokens = self.tokenizer.encode(prompt, request.prompt_field, completion.add_special_tokens)
        else:
            tokens = []  # not even BOS, so that the prompt is refused as empty
        return tokens, self.limits.resolve_sampling(tokens, sampling, request.prompt_field)

    def _encode_chat(self, chat: ChatInput, max_contexts: int = 1) -> list[int]:
        chat_format = self.tokenizer.chat_format
        check_length = None
        if self._screen_prompts:
            if len(chat.messages) > max_contexts * self.limits.max_model_len:
                raise RequestError("messages", f"are too many for the context of {self.limits.max_model_len} tokens")
            check_length = partial(self._check_length, "messages", max_contexts=max_contexts)
            check_length("".join(message["content"] for message in chat.messages))
        tools = [tool.for_template() for tool in chat.tools]
        check_schema_size(tools, "tools")
        if tools and not chat_format.renders_tools:
            raise RequestError("tools", "this model's chat template has no tool-call format that raydec can parse")
        if self._screen_prompts and not (chat_format.tool_call_format or chat_format.renders_tool_calls):
            for index, message in enumerate(chat.messages):
                if "tool_calls" in message:
                    raise RequestError(f"messages.{index}.tool_calls", "this model's chat template can't show them")

        variables: dict[str, Any] = {"add_generation_prompt": chat.add_generation_prompt}
        variables |= self._reasoning_variables(chat.reasoning_effort)
        variables |= chat.template_variables
        if tools:
            variables["tools"] = tools
        return self.tokenizer.encode_chat(chat.messages, variables, check_length)

    def _reasoning_variables(self, effort: str | None) -> dict[str, Any]:
        """Translates a reasoning effort into this chat template's variables, or refuses one that it doesn't support."""
        if effort is None:
            return {}
        chat_format = self.tokenizer.chat_format
        switches = chat_format.reasoning_variables - {"reasoning_effort"}  # the variables that turn reasoning off
        supported: list[str] = []
        if switches or not chat_format.has_reasoning:
            supported.append("none")
        if "reasoning_effort" in chat_format.reasoning_variables:
            supported += _REASONING_EFFORTS
        if effort not in supported:
            raise RequestError("reasoning_effort", f"this model takes {' or '.join(supported) or 'no value for it'}")
        return dict.fromkeys(switches, False) if effort == "none" else {"reasoning_effort": effort}

    def _parser_options(self, chat: ChatInput, prompt: list[int]) -> ParserOptions | None:
        """Returns None if the answer can have neither reasoning nor tool calls, or is wanted as the model wrote it."""
        chat_format = self.tokenizer.chat_format
        tools = {tool.name: tool.for_parser() for tool in chat.callable_tools}
        if not chat.parse_output or not (tools or chat_format.has_reasoning):
            return None
        prompt_end = self.tokenizer.decode(prompt[-_PROMPT_END_TOKENS:], skip_special_tokens=False)
        return ParserOptions(
            initial_state=chat_format.initial_state(prompt_end),
            tools=tools,
            tool_call_required=chat.tool_choice.required,
            single_tool_call=chat.tool_choice.single,
        )

    def _encode_prediction(self, prediction: str | None) -> list[int]:
        if prediction is None:
            return []
        self._check_length("prediction", prediction)
        tokens = self.tokenizer.encode_plain(prediction, "prediction")
        if len(tokens) > self.limits.max_model_len:
            raise RequestError("prediction", f"is longer than the context of {self.limits.max_model_len} tokens")
        return tokens

    def _check_length(self, field: str, text: str, max_contexts: int = 1) -> None:
        """Refuses a text that is clearly longer than `max_contexts` contexts, without tokenising all of it."""
        max_tokens = max_contexts * self.limits.max_model_len
        may_fit = len(text) <= max_tokens * self.tokenizer.max_token_chars
        prefix_chars = _FIRST_PREFIX_CHARS_PER_TOKEN * max_tokens
        while may_fit and prefix_chars < len(text):
            may_fit = len(self.tokenizer.encode(text[:prefix_chars], field)) <= max_tokens + _PREFIX_SLACK_TOKENS
            prefix_chars *= _PREFIX_GROWTH_FACTOR
        if not may_fit:
            raise RequestError(field, f"is far longer than the context of {self.limits.max_model_len} tokens")

    def _build_grammar(self, request: GenerationRequest, parser_options: ParserOptions | None) -> str:
        """Writes the request's grammar, and compiles it so that a bad one is refused before the request is queued."""
        if request.sampling.min_tokens or request.sampling.ignore_eos:
            field = "min_tokens" if request.sampling.min_tokens else "ignore_eos"
            problem = "can't be combined with an output format or an enforced tool call, which decides where to stop"
            raise RequestError(field, problem)

        # Output that isn't parsed must not contain tags, so its grammar is written for a chat format without any.
        chat_format = self.tokenizer.chat_format if parser_options else ChatFormat("", {})
        options = parser_options or ParserOptions(ParserState.CONTENT)
        output_format = request.output_format
        grammar = ""
        if output_format:  # first without the tools, so that an error names the field at fault
            without_tools = ParserOptions(options.initial_state)
            grammar = self._checked_grammar(chat_format, without_tools, output_format, request.output_format_field)
        if options.tools:
            grammar = self._checked_grammar(chat_format, options, output_format, "tools")
        return grammar

    def _checked_grammar(
        self, chat_format: ChatFormat, options: ParserOptions, output_format: OutputFormat | None, field: str
    ) -> str:
        """Writes and compiles one grammar, and attributes any error to `field`."""
        assert self._grammars, "this input processor was built without a grammar compiler"
        try:
            grammar = write_grammar(chat_format, options, output_format)
        except RequestError as error:
            raise RequestError(field, error.problem) from None
        self._grammars.check(grammar, field)
        return grammar
