"""OpenAI's response shapes."""

import time
from collections import Counter
from typing import Any

from raydec.api.backend import Call, Usage
from raydec.text.stream import Delta
from raydec.text.tokenizer import Tokenizer

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Responses:
    """Writes one call's response, or its chunks in order."""

    def __init__(self, call: Call, model: str, tokenizer: Tokenizer) -> None:
        self._call, self._tokenizer = call, tokenizer
        self._head = {"id": call.id, "created": int(time.time()), "model": model}
        self._wants_logprobs = call.prompts[0][1].logprobs is not None
        self._opened: set[int] = set()
        self._offsets: Counter[int] = Counter()

    def whole(self, deltas: dict[int, Delta], usage: Usage) -> Json:
        choices = []
        for index, delta in sorted(deltas.items()):
            message = {"message": {"role": "assistant", "content": delta.text, "refusal": None}}
            choices.append(self._choice(index, delta) | (message if self._call.chat else {"text": delta.text}))
        kind = "chat.completion" if self._call.chat else "text_completion"
        return self._head | {"object": kind, "choices": choices} | self._totals(usage)

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        """None while text is being held back."""
        first = index not in self._opened
        if not (first or delta.text or delta.logprobs or delta.finish_reason):
            return []
        self._opened.add(index)
        content = {"delta": ({"role": "assistant"} if first else {}) | {"content": delta.text}}
        return [self._chunk([self._choice(index, delta) | (content if self._call.chat else {"text": delta.text})])]

    def usage_chunk(self, usage: Usage) -> Json:
        return self._chunk([]) | self._totals(usage)

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {
            "object": "chat.completion.chunk" if self._call.chat else "text_completion",
            "choices": choices,
        }

    def _choice(self, index: int, delta: Delta) -> Json:
        logprobs = None
        if self._wants_logprobs:
            logprobs = self._chat_logprobs(delta) if self._call.chat else self._completion_logprobs(index, delta)
        return {"index": index, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _chat_logprobs(self, delta: Delta) -> Json:
        def entry(token: int, value: float) -> Json:
            spelling = self._tokenizer.token_bytes(token)
            return {"token": self._name(token), "logprob": max(_LEAST_LOGPROB, value), "bytes": list(spelling)}

        content = [
            entry(token, logprob.value) | {"top_logprobs": [entry(*other) for other in logprob.top]}
            for token, logprob in zip(delta.tokens, delta.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, index: int, delta: Delta) -> Json:
        offsets = []
        for token in delta.tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(
                byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token)
            )  # characters
        return {
            "tokens": [self._name(token) for token in delta.tokens],
            "token_logprobs": [max(_LEAST_LOGPROB, logprob.value) for logprob in delta.logprobs],
            "top_logprobs": [
                {
                    self._name(other): max(_LEAST_LOGPROB, value)
                    for other, value in [*logprob.top, (token, logprob.value)]
                }
                for token, logprob in zip(delta.tokens, delta.logprobs, strict=True)
            ],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")

    @staticmethod
    def _totals(usage: Usage) -> Json:
        return {
            "usage": {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            },
            "speculation": vars(usage.speculation) | {"acceptance_length": usage.speculation.acceptance_length},
        }
