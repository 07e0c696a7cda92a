"""Turns a request into engine input: applies the chat template, tokenises, and compiles any grammar."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from raydec.core.errors import RequestError
from raydec.core.request import RequestLimits
from raydec.core.sampling import SamplingParams
from raydec.core.scheduling.prefix_index import salt_digest
from raydec.inputs.grammars import build_grammar
from raydec.inputs.reasoning import ReasoningEfforts
from raydec.inputs.request import ChatInput, CompletionInput, GenerationRequest, ProcessedRequest
from raydec.inputs.tools import check_schema_size
from raydec.text.grammar_compiler import GrammarCompiler
from raydec.text.parsers.chat_format import ParserOptions, ParserState
from raydec.text.parsers.history import split_unfinished
from raydec.text.tokenizer import Tokenizer

# How much of a prompt's end is decoded to see whether the template has opened or closed the reasoning section.
_PROMPT_END_TOKENS = 12
# `tokenize` accepts this many times the context length, so that a client can measure a text that it must shorten.
# So does a request that asks for its prompt to be truncated.
_TOKENIZE_MAX_CONTEXTS = 8

# A long text is measured by tokenising ever longer prefixes of it. The first has this many characters for each token
# that is allowed, and each later one is this many times longer.
_FIRST_PREFIX_CHARS_PER_TOKEN = 8
_PREFIX_GROWTH_FACTOR = 4
# Cutting a text can split its last token into several, so a prefix may be over the limit by this much.
_PREFIX_SLACK_TOKENS = 64


def _max_contexts(sampling: SamplingParams) -> int:
    return _TOKENIZE_MAX_CONTEXTS if sampling.truncate_prompt_tokens else 1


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
        self._reasoning_efforts = ReasoningEfforts(tokenizer)

    def process(self, request: GenerationRequest) -> ProcessedRequest:
        """Checks the prompt, the prediction and the grammar, in that order.

        If `request.needs_grammar`, this blocks until the grammar has compiled, which can take seconds.
        """
        defaults: dict[str, Any] = {
            name: it for name, it in self.limits.sampling_defaults if name in request.unset_sampling
        }
        request = replace(request, sampling=self._encode_bad_words(replace(request.sampling, **defaults)))
        if isinstance(request.input, ChatInput):
            chat = self._without_unusable_tools(request.input)
            request = replace(request, input=chat)
            tokens = self._encode_chat(chat, _max_contexts(request.sampling))
            prompts = [self._fit(tokens, request.sampling, request.prompt_field)]
            parser_options = self._parser_options(chat, tokens)
        else:
            prompts = [self._process_prompt(prompt, request.input, request) for prompt in request.input.prompts]
            chat = None
            parser_options = None
        prediction = self._encode_prediction(request.prediction)
        if request.deferred_error:
            raise request.deferred_error
        if chat and chat.continue_final_message and request.output_format:
            raise RequestError(request.output_format_field, "can't apply to an answer that has already begun")
        grammar = None
        warnings: list[str] = []
        if request.needs_grammar:
            assert self._grammars, "this input processor was built without a grammar compiler"
            grammar, warnings = build_grammar(self._grammars, self.tokenizer.chat_format, request, parser_options)

        return ProcessedRequest(
            id=request.id,
            operation="chat" if chat else "text_completion",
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
            score_prompt=request.score_prompt or request.sampling.prompt_logprobs is not None,
            continues_prompt=not chat or chat.continue_final_message,
            warnings=(*request.warnings, *warnings),
        )

    def tokenize(self, prompt: str | ChatInput, add_special_tokens: bool = True) -> list[int]:
        """Returns a prompt's tokens, even if they don't fit the context. `add_special_tokens` applies only to text."""
        if isinstance(prompt, ChatInput):
            return self._encode_chat(self._without_unusable_tools(prompt), _TOKENIZE_MAX_CONTEXTS)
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
            self._check_length(request.prompt_field, prompt + completion.suffix, _max_contexts(sampling))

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
        return self._fit(tokens, sampling, request.prompt_field)

    def _fit(self, tokens: list[int], sampling: SamplingParams, field: str) -> tuple[list[int], SamplingParams]:
        """Truncates a prompt if the request asks for that, and checks it against the model."""
        num_kept = sampling.truncate_prompt_tokens
        if num_kept == -1:
            num_kept = max(self.limits.max_model_len - (sampling.max_tokens or 1), 1)
        if num_kept:
            tokens = tokens[-num_kept:]
        return tokens, self.limits.resolve_sampling(tokens, sampling, field)

    def _encode_bad_words(self, sampling: SamplingParams) -> SamplingParams:
        """A word has other tokens after a space. A lone space before the same tokens needs no entry of its own."""
        if not sampling.bad_words:
            return sampling
        sequences: list[Sequence[int]] = []
        for word in sampling.bad_words:
            if isinstance(word, str):
                texts = (word.lstrip() or word, f" {word.lstrip() or word}")
                bare, spaced = (self.tokenizer.encode(text, "bad_words", add_special_tokens=False) for text in texts)
                sequences += [bare] if spaced[1:] == bare else [bare, spaced]
            else:
                sequences.append(word)
        return replace(sampling, bad_words=sequences)

    def _without_unusable_tools(self, chat: ChatInput) -> ChatInput:
        """A model that has no tool-call format can still serve a request that forbids calls."""
        is_unusable = chat.forbids_tool_calls and not self.tokenizer.chat_format.renders_tools
        return replace(chat, tools=[]) if is_unusable else chat

    def _encode_chat(self, chat: ChatInput, max_contexts: int = 1) -> list[int]:
        chat_format = self.tokenizer.chat_format
        check_length = None
        if self._screen_prompts:
            if len(chat.messages) > max_contexts * self.limits.max_model_len:
                raise self.limits.overflow("messages", f"at least {len(chat.messages)}")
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
        variables |= self._reasoning_efforts.variables(chat.reasoning_effort)
        variables |= chat.template_variables
        if tools:
            variables["tools"] = tools
        if chat.documents:
            if not chat_format.renders_documents:
                raise RequestError("documents", "this model's chat template can't show them")
            variables["documents"] = chat.documents
        return self.tokenizer.encode_chat(chat.messages, variables, check_length, chat.continue_final_message)

    def _parser_options(self, chat: ChatInput, prompt: list[int]) -> ParserOptions | None:
        """Returns None if the answer can have neither reasoning nor tool calls, or is wanted as the model wrote it."""
        chat_format = self.tokenizer.chat_format
        tools = {tool.name: tool.for_parser() for tool in chat.callable_tools}
        if not chat.parse_output or not (tools or chat_format.has_reasoning):
            return None
        if chat.continue_final_message:
            _, key = split_unfinished(chat_format, chat.messages[-1])
            initial_state = ParserState.CONTENT if key == "content" else ParserState.REASONING
        else:
            prompt_end = self.tokenizer.decode(prompt[-_PROMPT_END_TOKENS:], skip_special_tokens=False)
            initial_state = chat_format.initial_state(prompt_end)
        return ParserOptions(
            initial_state=initial_state,
            tools=tools,
            tool_call_required=chat.tool_choice.required,
            single_tool_call=chat.tool_choice.single,
            continues_message=chat.continue_final_message,
        )

    def _encode_prediction(self, prediction: str | None) -> list[int]:
        if prediction is None:
            return []
        is_far_too_long = self._tokens_past_limit("prediction", prediction, self.limits.max_model_len)
        tokens = [] if is_far_too_long else self.tokenizer.encode_plain(prediction, "prediction")
        if is_far_too_long or len(tokens) > self.limits.max_model_len:
            raise RequestError("prediction", f"is longer than the context of {self.limits.max_model_len} tokens")
        return tokens

    def _check_length(self, field: str, text: str, max_contexts: int = 1) -> None:
        """Refuses a text that is clearly longer than `max_contexts` contexts, without tokenising all of it."""
        if num_tokens := self._tokens_past_limit(field, text, max_contexts * self.limits.max_model_len):
            raise self.limits.overflow(field, f"at least {num_tokens}")

    def _tokens_past_limit(self, field: str, text: str, max_tokens: int) -> int:
        """Returns a lower bound on the text's tokens if it is clearly over `max_tokens`, and otherwise 0."""
        if len(text) > max_tokens * self.tokenizer.max_token_chars:
            return math.ceil(len(text) / self.tokenizer.max_token_chars)
        prefix_chars = _FIRST_PREFIX_CHARS_PER_TOKEN * max_tokens
        while prefix_chars < len(text):
            num_tokens = len(self.tokenizer.encode(text[:prefix_chars], field)) - _PREFIX_SLACK_TOKENS
            if num_tokens > max_tokens:
                return num_tokens
            prefix_chars *= _PREFIX_GROWTH_FACTOR
        return 0
