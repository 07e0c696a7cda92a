"""OpenAI's response shapes."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raydec.api.backend import ProcessedRequest, Usage
from raydec.core.request import Logprob
from raydec.text.parsers.parser import ToolCallDelta
from raydec.text.stream import Delta, Step
from raydec.text.tokenizer import Tokenizer

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class ResponseOptions:
    """What a call asked of its response's form."""

    stream: bool = False
    usage: bool = False  # a last chunk for it
    running_usage: bool = False  # on every chunk
    steps: bool = False
    echoes: list[str] | None = None  # each prompt's text
    echo_only: bool = False  # the one token that the engine must make is left out


class ResponseBuilder:
    """Writes one call's response, or its chunks in order."""

    def __init__(self, call: ProcessedRequest, style: ResponseOptions, model: str, tokenizer: Tokenizer) -> None:
        self._call, self.style, self._tokenizer = call, style, tokenizer
        self._head = {"id": call.id, "created": int(time.time()), "model": model}
        self._wants_logprobs = call.prompts[0][1].logprobs is not None
        self._opened: set[int] = set()
        self._offsets: Counter[int] = Counter()

    def whole(self, deltas: dict[int, Delta], usage: Usage) -> Json:
        choices = [self._choice(index, delta) for index, delta in sorted(deltas.items())]
        kind = "chat.completion" if self._call.chat else "text_completion"
        return self._head | {"object": kind, "choices": choices} | self._totals(usage)

    def chunks(self, deltas: dict[int, Delta], usage: Callable[[], Usage]) -> list[Json]:
        """None for a choice whose text is being held back."""
        totals = self._totals(usage()) if self.style.running_usage else {}
        return [
            self._chunk([self._choice(index, delta)]) | totals
            for index, delta in deltas.items()
            if index not in self._opened or self.style.steps or _says_something(delta)
        ]

    def usage_chunk(self, usage: Usage) -> Json:
        return self._chunk([]) | self._totals(usage)

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {
            "object": "chat.completion.chunk" if self._call.chat else "text_completion",
            "choices": choices,
        }

    def _choice(self, index: int, delta: Delta) -> Json:
        first = index not in self._opened
        self._opened.add(index)
        if self.style.echo_only:
            delta = Delta(finish_reason="length", prompt_logprobs=delta.prompt_logprobs)
        choice = {"index": index, "finish_reason": delta.finish_reason}
        choice |= self._chat(index, delta, first) if self._call.chat else self._completion(index, delta, first)
        return choice | ({"steps": list(map(_step, delta.steps))} if self.style.steps else {})

    def _chat(self, index: int, delta: Delta, first: bool) -> Json:
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [self._tool_call(index, piece) for piece in delta.calls]
        if not self.style.stream:
            message |= {"content": None if delta.calls and not delta.text else delta.text, "refusal": None}
        logprobs = self._chat_logprobs(delta) if self._wants_logprobs else None
        return {"delta" if self.style.stream else "message": message, "logprobs": logprobs}

    def _tool_call(self, index: int, piece: ToolCallDelta) -> Json:
        call: Json = {"index": piece.index} if self.style.stream else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return call | {
            "id": f"call_{self._call.id[-16:]}_{index}_{piece.index}",
            "type": "function",
            "function": function,
        }

    def _completion(self, index: int, delta: Delta, first: bool) -> Json:
        echo, prompt = "", list[int]()
        if first and self.style.echoes:
            echo, prompt = self.style.echoes[index // self._call.n], self._call.prompts[index // self._call.n][0]
        logprobs = self._completion_logprobs(index, delta, echo, prompt) if self._wants_logprobs else None
        return {"text": echo + delta.text, "logprobs": logprobs}

    def _chat_logprobs(self, delta: Delta) -> Json:
        def entry(token: int, value: float) -> Json:
            spelling = self._tokenizer.token_bytes(token)
            return {"token": self._name(token), "logprob": max(_LEAST_LOGPROB, value), "bytes": list(spelling)}

        content = [
            entry(token, logprob.value) | {"top_logprobs": [entry(*other) for other in logprob.top]}
            for token, logprob in zip(delta.tokens, delta.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, index: int, delta: Delta, echo: str, prompt: list[int]) -> Json:
        """Nothing predicts a prompt's first token, so its entries are null."""
        tokens, offsets = prompt + delta.tokens, []
        for place, token in enumerate(tokens):
            offsets.append(self._offsets[index])
            spelling = self._tokenizer.token_bytes(token)
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in spelling)  # characters
            if place == len(prompt) - 1:
                self._offsets[index] = len(echo)
            elif prompt and not place and not echo.encode().startswith(spelling.strip()):  # the tokenizer added it
                self._offsets[index] = 0
        scored = list(zip(tokens[bool(prompt) :], delta.prompt_logprobs + delta.logprobs, strict=True))
        unscored = [None] * bool(prompt)
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [*unscored, *(max(_LEAST_LOGPROB, logprob.value) for _, logprob in scored)],
            "top_logprobs": [*unscored, *(self._alternatives(*pair) for pair in scored)],
            "text_offset": offsets,
        }

    def _alternatives(self, token: int, logprob: Logprob) -> dict[str, float]:
        return {
            self._name(other): max(_LEAST_LOGPROB, value) for other, value in [*logprob.top, (token, logprob.value)]
        }

    def _name(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")

    def _totals(self, usage: Usage) -> Json:
        made = 0 if self.style.echo_only else usage.completion_tokens
        details = ("reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens")
        return {
            "usage": {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": made,
                "total_tokens": usage.prompt_tokens + made,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
                "completion_tokens_details": {name: getattr(usage, name) for name in details},
            },
            "speculation": vars(usage.speculation) | {"acceptance_length": usage.speculation.acceptance_length},
        }


def _says_something(delta: Delta) -> bool:
    return bool(delta.text or delta.reasoning or delta.calls or delta.logprobs or delta.finish_reason)


def _step(step: Step) -> Json:
    tokens = [{"text": text, "drafted": place < len(step.texts)} for place, text in enumerate(step.texts, 1)]
    return {"drafted": step.drafted, "tokens": tokens}
