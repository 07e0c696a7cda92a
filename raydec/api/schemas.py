"""Request bodies. Types are checked here, and ranges in SamplingParams."""

from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raydec.core.errors import RequestError
from raydec.core.sampling import SamplingParams

MAX_CHOICES = 128  # of one call, over all of its prompts


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = None


class SpeculationOptions(_Strict, extra="forbid"):
    max_depth: int | None = Field(None, ge=0)
    drafter: str | None = None


class Body(_Strict, extra="allow"):
    # Options that others define and we can't honour, each with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "tools": ([],), "tool_choice": ("none", "auto"), "functions": ([],), "function_call": ("none", "auto"),
        "response_format": ({"type": "text"},), "prediction": (), "audio": (), "modalities": (["text"],),
        "web_search_options": (), "reasoning_effort": (), "echo": (False,), "suffix": ("",), "best_of": (1,),
        "prompt_logprobs": (), "use_beam_search": (False,), "structured_outputs": (), "guided_json": (),
        "guided_regex": (), "guided_choice": (), "guided_grammar": (), "chat_template": (),
    }  # fmt: skip

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    speculation: SpeculationOptions | None = None
    priority: int | None = Field(None, ge=-(2**31), lt=2**31)
    deadline_ms: int | None = Field(None, ge=1, lt=2**31)

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            body = cls.model_validate_json(raw.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            first = error.errors()[0]
            # A union's errors name its branches too, as in `list[str]`.
            path = [
                str(part) for part in first["loc"] if isinstance(part, int) or (part.isidentifier() and part != "str")
            ]
            raise RequestError(".".join(path) or "body", first["msg"]) from None
        for name, value in (body.model_extra or {}).items():
            if name in cls.UNSUPPORTED and value is not None and value not in cls.UNSUPPORTED[name]:
                raise RequestError(name, "is not supported")
        return body

    def _sampling(self, **overrides: Any) -> SamplingParams:
        given = {name: getattr(self, name, None) for name in SamplingParams.__dataclass_fields__} | overrides
        if not all(key.isascii() and key.isdecimal() and len(key) < 10 for key in self.logit_bias or ()):
            raise RequestError("logit_bias", "its keys must be token ids")
        given["logit_bias"] = {int(key): bias for key, bias in (self.logit_bias or {}).items()}
        return SamplingParams(**{name: value for name, value in given.items() if value is not None})


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None

    def for_template(self, index: int) -> dict[str, Any]:
        field, content = f"messages.{index}", self.content
        if self.tool_calls:
            raise RequestError(f"{field}.tool_calls", "is not supported")
        if content is None and self.role != "assistant":
            raise RequestError(f"{field}.content", "is missing")
        if isinstance(content, list):
            for part in content:
                if part.get("type") != "text" or not isinstance(part.get("text"), str):
                    kind = str(part.get("type"))[:40]
                    raise RequestError(f"{field}.content", f"only parts with text are supported, not this {kind!r} one")
            content = "\n".join(part["text"] for part in content)
        message = {"role": "system" if self.role == "developer" else self.role, "content": content or ""}
        return message | ({"name": self.name} if self.name else {})


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**63)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    chat_template_kwargs: dict[str, Any] | None = None

    def sampling(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self._sampling(max_tokens=self.max_completion_tokens or self.max_tokens, logprobs=logprobs)


class CompletionBody(Body):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = None

    def sampling(self) -> SamplingParams:
        return self._sampling(max_tokens=max(16, self.min_tokens or 0) if self.max_tokens is None else self.max_tokens)

    def prompts(self) -> list[Any]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts: list[Any] = [self.prompt] if single else list(self.prompt)
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise RequestError("prompt", f"a call may ask for up to {MAX_CHOICES} answers")
        return prompts
