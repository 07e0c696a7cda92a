"""Renders output as OpenAI's responses and stream chunks."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from raydec.api.backend import ApiError, Usage
from raydec.api.openai.chat_schemas import ChatBody
from raydec.api.openai.schemas import ChoicesBody, CompletionBody, StreamOptions
from raydec.api.response_builder import Json, ResponseBuilder, data_event, error_body, speculation_fields
from raydec.core.request import Logprob
from raydec.inputs.request import ProcessedRequest
from raydec.text.parsers.parser import ToolCallDelta
from raydec.text.stream import Delta, StepDetail
from raydec.text.tokenizer import Tokenizer

# JSON has no infinity, so lower logprobs are reported as this, as OpenAI does.
_MIN_LOGPROB = -9999.0
# A tool call's id is made unique with this much of the random end of the request's id.
_CALL_ID_RANDOM_CHARS = 16
_DONE_EVENT = b"data: [DONE]\n\n"


class _OpenAIResponseBuilder(ResponseBuilder):
    """The `ResponseBuilder` logic that chat and completions share. They differ in what a choice contains."""

    _RESPONSE_OBJECT: str  # the `object` field of a whole response
    _CHUNK_OBJECT: str  # and of a stream chunk

    def __init__(self, body: ChoicesBody, request: ProcessedRequest, model_name: str, tokenizer: Tokenizer) -> None:
        self.streaming = bool(body.stream)
        self._request = request
        self._tokenizer = tokenizer
        self._common_fields = {"id": request.id, "created": request.created_at, "model": model_name}
        self._stream_options = body.stream_options or StreamOptions()
        self._include_steps = bool(body.speculation and body.speculation.detail)
        _, sampling = request.prompts[0]
        self._num_top_logprobs = sampling.logprobs
        self._include_logprobs = sampling.logprobs is not None
        self._num_top_prompt_logprobs = sampling.prompt_logprobs
        self._include_token_ids = bool(body.return_token_ids)
        self._names_tokens_by_id = bool(body.return_tokens_as_token_ids)
        self._started_choices: set[int] = set()

    def body(self, deltas: dict[int, Delta], usage: Usage) -> Json:
        choices = [self._choice(index, delta) for index, delta in sorted(deltas.items())]
        return self._envelope(self._RESPONSE_OBJECT, choices) | self._usage_fields(usage)

    def events(self, deltas: dict[int, Delta], get_usage: Callable[[], Usage]) -> bytes:
        """Returns one chunk for each choice. After its first, a choice whose text is all held back gets none."""
        usage_fields = self._usage_fields(get_usage()) if self._stream_options.continuous_usage_stats else {}
        shows_tokens = self._include_steps or self._include_token_ids
        events = []
        for index, delta in deltas.items():
            if index not in self._started_choices or shows_tokens or _has_output(delta):
                events.append(data_event(self._chunk([self._choice(index, delta)]) | usage_fields))
        return b"".join(events)

    def final_events(self, get_usage: Callable[[], Usage]) -> bytes:
        if self._stream_options.include_usage:
            return data_event(self._chunk([]) | self._usage_fields(get_usage())) + _DONE_EVENT
        return _DONE_EVENT

    def error_events(self, error: ApiError) -> bytes:
        return data_event(error_body(error)) + _DONE_EVENT

    @abstractmethod
    def _choice_content(self, index: int, delta: Delta, is_first: bool) -> Json:
        """Returns a choice's text or message, and its logprobs. `is_first` is true for the choice's first delta."""

    def _chunk(self, choices: list[Json]) -> Json:
        return self._envelope(self._CHUNK_OBJECT, choices)

    def _envelope(self, object_type: str, choices: list[Json]) -> Json:
        return self._common_fields | {"object": object_type, "choices": choices}

    def _choice(self, index: int, delta: Delta) -> Json:
        is_first = index not in self._started_choices
        self._started_choices.add(index)
        choice = {"index": index, "finish_reason": delta.finish_reason} | self._choice_content(index, delta, is_first)
        if self._include_steps:
            choice["steps"] = [_step_fields(step) for step in delta.steps]
        if self._include_token_ids:
            choice["token_ids"] = delta.tokens
        if is_first:
            prompt, _ = self._request.prompts[index // self._request.n]
            choice |= self._prompt_fields(prompt, delta)
        return choice

    def _prompt_fields(self, prompt: list[int], delta: Delta) -> Json:
        """Returns vLLM's `prompt_token_ids` and `prompt_logprobs`, if they were asked for."""
        fields: Json = {"prompt_token_ids": prompt} if self._include_token_ids else {}
        if self._num_top_prompt_logprobs is not None:
            fields["prompt_logprobs"] = [None, *map(self._ranked_logprobs, prompt[1:], delta.prompt_logprobs)]
        return fields

    def _ranked_logprobs(self, token: int, logprob: Logprob) -> Json:
        top = enumerate(logprob.top[: self._num_top_prompt_logprobs], 1)
        ranked = [(logprob.rank, (token, logprob.value)), *top]
        return {
            str(each): {"logprob": max(_MIN_LOGPROB, value), "rank": rank, "decoded_token": self._token_text(each)}
            for rank, (each, value) in ranked
        }

    def _usage_fields(self, usage: Usage) -> Json:
        return {
            "usage": {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
                "completion_tokens_details": {
                    "reasoning_tokens": usage.reasoning_tokens,
                    "accepted_prediction_tokens": usage.accepted_prediction_tokens,
                    "rejected_prediction_tokens": usage.rejected_prediction_tokens,
                },
            },
            **speculation_fields(usage),
        }

    def _token_text(self, token: int) -> str:
        """Returns a token as logprobs show it. Bytes that are not a whole character appear as `\\xNN`."""
        if self._names_tokens_by_id:
            return f"token_id:{token}"
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")


class ChatResponseBuilder(_OpenAIResponseBuilder):
    """Renders the output of /v1/chat/completions."""

    _RESPONSE_OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, body: ChatBody, request: ProcessedRequest, model_name: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, request, model_name, tokenizer)
        self._include_reasoning = body.include_reasoning

    def _envelope(self, object_type: str, choices: list[Json]) -> Json:
        """A chat has one prompt, so its fields go beside the choices."""
        keys = ("prompt_token_ids", "prompt_logprobs")
        prompt_fields = {key: choice.pop(key) for choice in choices for key in keys if key in choice}
        return super()._envelope(object_type, choices) | prompt_fields

    def _choice_content(self, index: int, delta: Delta, is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = delta.text
        if delta.reasoning and self._include_reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [self._tool_call(index, fragment) for fragment in delta.tool_calls]
        logprobs = self._logprobs(delta) if self._include_logprobs else None
        if self.streaming:
            return {"delta": message, "logprobs": logprobs}
        if delta.tool_calls and not delta.text:
            message["content"] = None
        message["refusal"] = None
        return {"message": message, "logprobs": logprobs}

    def _tool_call(self, choice_index: int, fragment: ToolCallDelta) -> Json:
        """Only a call's first fragment carries its id and its name."""
        call: Json = {"index": fragment.index} if self.streaming else {}
        if fragment.name is None:
            return call | {"function": {"arguments": fragment.arguments}}
        return call | {
            "id": f"call_{self._request.id[-_CALL_ID_RANDOM_CHARS:]}_{choice_index}_{fragment.index}",
            "type": "function",
            "function": {"name": fragment.name, "arguments": fragment.arguments},
        }

    def _logprobs(self, delta: Delta) -> Json:
        content = []
        for token, logprob in zip(delta.tokens, delta.logprobs, strict=True):
            top_logprobs = [self._logprob_entry(other, value) for other, value in logprob.top]
            content.append(self._logprob_entry(token, logprob.value) | {"top_logprobs": top_logprobs})
        return {"content": content, "refusal": None}

    def _logprob_entry(self, token: int, value: float) -> Json:
        return {
            "token": self._token_text(token),
            "logprob": max(_MIN_LOGPROB, value),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


class CompletionResponseBuilder(_OpenAIResponseBuilder):
    """Renders the output of /v1/completions."""

    _RESPONSE_OBJECT = "text_completion"
    _CHUNK_OBJECT = "text_completion"

    def __init__(self, body: CompletionBody, request: ProcessedRequest, model_name: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, request, model_name, tokenizer)
        self._echo_only = body.echo_only
        self._echo_texts: list[str] = []  # one for each prompt, or none if the client didn't ask for an echo
        if body.echo:
            self._echo_texts = [
                prompt if isinstance(prompt, str) else tokenizer.decode(prompt, skip_special_tokens=False)
                for prompt in body.prompts
            ]
        self._next_offset: Counter[int] = Counter()  # by choice: the character at which its next token starts

    def _choice(self, index: int, delta: Delta) -> Json:
        if self._echo_only:  # drop the one token that the engine had to generate
            delta = Delta(finish_reason="length", prompt_logprobs=delta.prompt_logprobs)
        return super()._choice(index, delta)

    def _usage_fields(self, usage: Usage) -> Json:
        return super()._usage_fields(replace(usage, completion_tokens=0) if self._echo_only else usage)

    def _choice_content(self, index: int, delta: Delta, is_first: bool) -> Json:
        echo_text = ""
        echo_tokens: list[int] = []
        if is_first and self._echo_texts:
            prompt_index = index // self._request.n
            echo_text = self._echo_texts[prompt_index]
            echo_tokens, _ = self._request.prompts[prompt_index]
        logprobs = self._logprobs(index, delta, echo_text, echo_tokens) if self._include_logprobs else None
        return {"text": echo_text + delta.text, "logprobs": logprobs}

    def _logprobs(self, index: int, delta: Delta, echo_text: str, echo_tokens: list[int]) -> Json:
        tokens = echo_tokens + delta.tokens
        # No token precedes a prompt's first, so it has no logprob, and its entries are null.
        nulls = [None] if echo_tokens else []
        logprobs = delta.prompt_logprobs + delta.logprobs if echo_tokens else delta.logprobs
        scored = list(zip(tokens[len(nulls) :], logprobs, strict=True))
        return {
            "tokens": [self._token_text(token) for token in tokens],
            "token_logprobs": [*nulls, *(max(_MIN_LOGPROB, logprob.value) for _, logprob in scored)],
            "top_logprobs": [*nulls, *(self._top_logprobs(token, logprob) for token, logprob in scored)],
            "text_offset": self._text_offsets(index, tokens, echo_text, len(echo_tokens)),
        }

    def _top_logprobs(self, token: int, logprob: Logprob) -> dict[str, float]:
        """Returns the likeliest tokens, and the chosen one even if it is not among them."""
        candidates = [*logprob.top[: self._num_top_logprobs], (token, logprob.value)]
        return {self._token_text(candidate): max(_MIN_LOGPROB, value) for candidate, value in candidates}

    def _text_offsets(self, index: int, tokens: list[int], echo_text: str, num_echo_tokens: int) -> list[int]:
        """Returns the character of the choice's text at which each token starts, and advances the choice's offset."""
        offsets = []
        offset = self._next_offset[index]
        for position, token in enumerate(tokens):
            offsets.append(offset)
            token_bytes = self._tokenizer.token_bytes(token)
            if position == num_echo_tokens - 1:
                offset = len(echo_text)
            elif position == 0 and num_echo_tokens and not echo_text.encode().startswith(token_bytes.strip()):
                offset = 0  # the tokenizer added this token, so the echo doesn't contain it
            else:
                offset += _count_characters(token_bytes)
        self._next_offset[index] = offset
        return offsets


def _count_characters(utf8: bytes) -> int:
    """Counts the characters that start in these bytes, which is every byte but the continuation bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)


def _has_output(delta: Delta) -> bool:
    return bool(delta.text or delta.reasoning or delta.tool_calls or delta.logprobs or delta.finish_reason)


def _step_fields(step: StepDetail) -> Json:
    num_accepted = len(step.token_texts) - 1
    tokens = [{"text": text, "drafted": position < num_accepted} for position, text in enumerate(step.token_texts)]
    return {"drafted": step.num_drafted, "depth_reason": step.depth_reason, "tokens": tokens}
