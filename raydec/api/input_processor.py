"""Meets a body with the model: its tokens, its markup and its grammar."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from raydec.api.backend import ProcessedRequest
from raydec.api.openai.chat_schemas import ChatBody, Conversation, TokenizeBody
from raydec.api.openai.response_builder import ResponseOptions
from raydec.api.openai.schemas import CompletionBody, DetokenizeBody, GenerationBody, StreamOptions, text_of
from raydec.core.errors import RequestError
from raydec.core.request import Limits
from raydec.core.sampling import SamplingParams
from raydec.text.grammar_compiler import GrammarCompiler
from raydec.text.parsers.chat_format import ChatFormat, ParserOptions, ParserState
from raydec.text.parsers.grammar import OutputFormat, needs_grammar, write_grammar
from raydec.text.tokenizer import Tokenizer

_THREADS = 64  # most only wait for a grammar
_EFFORTS = ("low", "medium", "high")
_CUT_TOKENS = 64  # that cutting a text short might add
_COUNTED_CONTEXTS = 8  # a client may tokenise more than fits, to see what to leave out
_OPENING_TOKENS = 12  # at a prompt's end, which show whether the template has opened the reasoning


@dataclass(frozen=True)
class Order:
    """A call that still lacks its headers and its grammar."""

    call: ProcessedRequest
    style: ResponseOptions
    format_field: str
    format: OutputFormat | None


class InputProcessor:
    def __init__(self, tokenizer: Tokenizer, limits: Limits, grammars: GrammarCompiler) -> None:
        self.tokenizer, self.limits, self._grammars = tokenizer, limits, grammars
        self.threads = ThreadPoolExecutor(_THREADS, "intake")  # apart from those that the router itself needs
        tokenizer.warm()

    def chat(self, body: ChatBody) -> Order:
        sampling, (tools, must_call), chat_format = body.sampling(), body.callable_tools(), self.tokenizer.chat_format
        tokens = self._encode_chat(body, {})
        opening = chat_format.opening(self.tokenizer.decode(tokens[-_OPENING_TOKENS:], specials=True))
        narrowed = 0 < len(tools) < len(body.tools or ())
        turn = (
            ParserOptions(opening, tools, must_call, body.one_call, narrowed) if tools or chat_format.reasons else None
        )
        order = self._order(body, [(tokens, self.limits.resolve_sampling(tokens, sampling, "messages"))])
        return replace(order, call=replace(order.call, parser_options=turn))

    def completion(self, body: CompletionBody) -> Order:
        sampling, prompts, echoes = body.sampling(), [], []
        if body.suffix and body.echo:
            raise RequestError("suffix", "can't be combined with echo")
        for prompt in body.prompts():
            tokens, ends = self._encode_prompt(prompt, body.suffix or "", body.add_special_tokens is not False)
            own = replace(sampling, stop_token_ids=[*sampling.stop_token_ids, *ends]) if ends else sampling
            prompts.append((tokens, self.limits.resolve_sampling(tokens, own)))
            if body.echo:
                echoes.append(prompt if isinstance(prompt, str) else self.tokenizer.decode(tokens, specials=True))
        order = self._order(body, prompts)
        call = replace(order.call, score_prompt=bool(body.echo) and sampling.logprobs is not None)
        return replace(order, call=call, style=replace(order.style, echoes=echoes, echo_only=body.echo_only))

    def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        if (body.prompt is None) == (not body.messages):
            raise RequestError("prompt", "give either a prompt or messages")
        if body.prompt is None:
            tokens = self._encode_chat(body, {"add_generation_prompt": body.add_generation_prompt}, _COUNTED_CONTEXTS)
        else:
            self._check_length("prompt", body.prompt, _COUNTED_CONTEXTS)
            tokens = self.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
        return {"count": len(tokens), "max_model_len": self.limits.max_model_len, "tokens": tokens}

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        if len(body.tokens) > self.limits.max_model_len:
            raise RequestError("tokens", f"are more than the context of {self.limits.max_model_len}")
        self.limits.check_tokens("tokens", body.tokens)
        return {"prompt": self.tokenizer.decode(body.tokens, specials=True)}

    async def grammar(self, order: Order) -> str | None:
        """Compiled here once, so that a bad one is refused before it waits for a replica."""
        turn, sampling = order.call.parser_options or ParserOptions(ParserState.CONTENT), order.call.prompts[0][1]
        if not needs_grammar(turn, order.format):
            return None
        if sampling.min_tokens or sampling.ignore_eos:
            field = "min_tokens" if sampling.min_tokens else "ignore_eos"
            raise RequestError(field, "can't be combined with a format or an enforced tool call, which decides the end")
        return await asyncio.get_running_loop().run_in_executor(self.threads, self._compile, order, turn)

    def _compile(self, order: Order, turn: ParserOptions) -> str:
        chat_format = self.tokenizer.chat_format if order.call.parser_options else ChatFormat("", {})

        def checked(turn: ParserOptions, field: str) -> str:
            try:
                self._grammars.check(grammar := write_grammar(chat_format, turn, order.format), field)
            except RequestError as error:
                raise RequestError(field, error.problem) from None
            return grammar

        alone = (
            checked(ParserOptions(turn.opening), order.format_field) if order.format else ""
        )  # to name the right field
        return checked(turn, "tools") if turn.tools else alone

    def _order(self, body: GenerationBody, prompts: list[tuple[list[int], SamplingParams]]) -> Order:
        chat, speculation, prediction = isinstance(body, ChatBody), body.speculation, []
        if body.prediction:
            expected = text_of(body.prediction.content, "prediction.content", "")
            self._check_length("prediction", expected)
            prediction = self.tokenizer.encode_plain(expected, "prediction")
            if len(prediction) > self.limits.max_model_len:
                raise RequestError("prediction", f"is longer than the context of {self.limits.max_model_len} tokens")
        call = ProcessedRequest(
            id=f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            chat=chat,
            prompts=prompts,
            n=body.n or 1,
            max_depth=speculation.max_depth if speculation else None,
            drafter=speculation.drafter if speculation else None,
            priority=body.priority or 0,
            deadline_seconds=body.deadline_ms and body.deadline_ms / 1000,
            headers={},
            prediction=prediction,
        )
        options, steps = body.stream_options or StreamOptions(), bool(speculation and speculation.detail)
        style = ResponseOptions(
            bool(body.stream), bool(options.include_usage), bool(options.continuous_usage_stats), steps
        )
        return Order(call, style, *body.format())

    def _check_length(self, field: str, text: str, contexts: int = 1) -> None:
        """Refuses a text that can't fit, having tokenised no more of it than shows that."""
        most = contexts * self.limits.max_model_len
        fits, size = len(text) <= most * self.tokenizer.longest_token, 8 * most
        while fits and size < len(text):
            fits, size = len(self.tokenizer.encode(text[:size], field)) <= most + _CUT_TOKENS, 4 * size
        if not fits:
            raise RequestError(field, f"is far longer than the context of {self.limits.max_model_len} tokens")

    def _encode_prompt(self, prompt: str | list[int], suffix: str, specials: bool) -> tuple[list[int], list[int]]:
        """With any further tokens that end its answer."""
        if not isinstance(prompt, str):
            if suffix:
                raise RequestError("suffix", "needs a prompt that is text")
            return prompt, []
        self._check_length("prompt", prompt + suffix)
        if suffix:
            return self.tokenizer.encode_infill(prompt, suffix)
        return self.tokenizer.encode(prompt, add_special_tokens=specials) if prompt else [], []

    def _encode_chat(self, body: Conversation, variables: dict[str, Any], contexts: int = 1) -> list[int]:
        messages = [message.for_template(index) for index, message in enumerate(body.messages)]
        self._check_length("messages", "".join(message["content"] for message in messages), contexts)
        chat_format, tools = self.tokenizer.chat_format, body.shown_tools()
        if tools and not chat_format.takes_tools:
            raise RequestError("tools", "this model's chat template has no tool markup that raydec reads")
        called = next((index for index, message in enumerate(messages) if "tool_calls" in message), None)
        if called is not None and not (chat_format.dialect or chat_format.replays_calls):
            raise RequestError(f"messages.{called}.tool_calls", "this model's chat template can't show them")
        variables |= self._effort(body.reasoning_effort) | (body.chat_template_kwargs or {})
        return self.tokenizer.encode_chat(messages, variables | ({"tools": tools} if tools else {}))

    def _effort(self, effort: str | None) -> dict[str, Any]:
        """As the template's own variables."""
        chat_format = self.tokenizer.chat_format
        switches, levels = chat_format.variables - {"reasoning_effort"}, "reasoning_effort" in chat_format.variables
        known = [*["none"] * bool(switches or not chat_format.reasons), *_EFFORTS * levels]
        if effort is not None and effort not in known:
            raise RequestError("reasoning_effort", f"this model takes {' or '.join(known) or 'no value for it'}")
        if effort == "none":
            return dict.fromkeys(switches, False)
        return {"reasoning_effort": effort} if effort else {}
