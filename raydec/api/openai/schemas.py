"""Request bodies. Types are checked here, and ranges in SamplingParams."""

import re
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json, to_json

from raydec.core.errors import RequestError
from raydec.core.sampling import SamplingParams
from raydec.text.parsers.grammar import OutputFormat

MAX_CHOICES = 128  # of one call, over all of its prompts
MAX_SCHEMA_BYTES = 1 << 20  # of a format, and of all the tools
_GUIDED = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}  # vLLM's older names
_MOST_FAULTS = 1000
T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # or a long list of wrong values would take seconds to describe


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class SpeculationOptions(Strict, extra="forbid"):
    max_depth: int | None = Field(None, ge=0)
    drafter: str | None = None
    detail: bool | None = None


class NamedSchema(Strict):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp's clients put it


class StructuredOutputs(Strict, extra="forbid"):
    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = Field(None, min_length=1)


Content = str | Items[dict[str, Any]]


class PredictedOutput(Strict):
    type: Literal["content"] = "content"
    content: Content


def text_of(content: Content, field: str, joint: str) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if (kind := part.get("type")) not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise RequestError(field, f"only parts with text are supported, not this {str(kind)[:40]!r} one")
    return joint.join(part[part["type"]] for part in content)


def read_object(text: str) -> dict[str, Any] | None:
    """JSON that came inside a string, under the body's own limit on nesting."""
    with suppress(ValueError):
        if isinstance(value := from_json(text, allow_inf_nan=False), dict):
            return value
    return None


def check_schema_size(value: Any, field: str) -> None:
    if len(to_json(value)) > MAX_SCHEMA_BYTES:
        raise RequestError(field, f"is over the limit of {MAX_SCHEMA_BYTES >> 20} MiB")


class Body(Strict, extra="allow"):
    # Options that others define and we can't honour, each with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "tools": ([],), "tool_choice": ("none", "auto"), "functions": ([],), "function_call": ("none", "auto"),
        "audio": (), "modalities": (["text"],), "web_search_options": (), "reasoning_effort": (), "moderation": (),
        "store": (False,), "service_tier": ("auto", "default"), "verbosity": ("medium",), "prompt_cache_options": (),
        "prompt_cache_retention": ("in_memory", "in-memory"), "echo": (False,), "suffix": ("",), "best_of": (1,),
        "prompt_logprobs": (), "use_beam_search": (False,), "length_penalty": (1,), "guided_grammar": (),
        "guided_whitespace_pattern": (), "structural_tag": (), "chat_template": (), "documents": ([],),
        "continue_final_message": (False,), "add_generation_prompt": (True,), "truncate_prompt_tokens": (),
        "include_stop_str_in_output": (False,), "skip_special_tokens": (True,), "allowed_token_ids": (),
        "bad_words": ([],), "logits_processors": ([],), "cache_salt": (), "prompt_embeds": (), "grammar": ("",),
        "return_token_ids": (False,), "return_tokens_as_token_ids": (False,), "include_reasoning": (True,),
        "top_logprobs": (0,), "add_special_tokens": (False,),
    }  # fmt: skip

    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            body = cls.model_validate_json(raw.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            if error.error_count() > _MOST_FAULTS:
                raise RequestError("body", f"has {error.error_count()} wrong values") from None
            first = error.errors(include_input=False)[0]
            # A union's errors name its branches too, as in `list[str]`.
            path = [str(part) for part in first["loc"] if re.fullmatch(r"(?!str$)[a-z_\d]+", str(part))]
            raise RequestError(".".join(path) or "body", first["msg"]) from None
        for name, value in (body.model_extra or {}).items():
            if name in cls.UNSUPPORTED and value is not None and value not in cls.UNSUPPORTED[name]:
                raise RequestError(name, "is not supported")
        return body


class DetokenizeBody(Body):
    tokens: Items[int]


class GenerationBody(Body):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**63)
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
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    speculation: SpeculationOptions | None = None
    priority: int | None = Field(None, ge=-(2**31), lt=2**31)
    deadline_ms: int | None = Field(None, ge=1, lt=2**31)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = Field(None, min_length=1)
    prediction: PredictedOutput | None = None

    def format(self) -> tuple[str, OutputFormat | None]:
        """With the field that asked for it."""
        own = self.structured_outputs.model_dump(by_alias=True) if self.structured_outputs else {}
        asked = [(f"structured_outputs.{kind}", kind, value) for kind, value in own.items()]
        asked += [(name, kind, getattr(self, name)) for name, kind in _GUIDED.items()]
        if (wanted := self.response_format) and wanted.type != "text":
            if wanted.type == "json_schema" and not (wanted.json_schema or wanted.schema_):
                raise RequestError("response_format.json_schema", "is missing")
            schema = wanted.json_schema.schema_ if wanted.json_schema else wanted.schema_ or {"type": "object"}
            asked.append(("response_format", "json", schema))
        if not (asked := [entry for entry in asked if entry[2] is not None and entry[2] is not False]):
            return "", None
        (field, kind, value), *others = asked
        if others:
            raise RequestError(field, f"can't be combined with {others[0][0]}")
        check_schema_size(value, field)
        if kind == "regex" and (len(value) - len(value.rstrip("\\"))) % 2:  # llguidance would drop it
            raise RequestError(field, "ends in a lone backslash")
        if kind in ("regex", "choice"):
            return field, OutputFormat(regex=value) if kind == "regex" else OutputFormat(choices=value)
        if isinstance(value, str) and (value := read_object(value)) is None:
            raise RequestError(field, "is not a JSON object")
        return field, OutputFormat(schema={"type": "object"} if kind == "json_object" else value)

    def _sampling(self, **overrides: Any) -> SamplingParams:
        given = {name: getattr(self, name, None) for name in SamplingParams.__dataclass_fields__} | overrides
        if not all(key.isascii() and key.isdecimal() and len(key) < 10 for key in self.logit_bias or ()):
            raise RequestError("logit_bias", "its keys must be token ids")
        given["logit_bias"] = {int(key): bias for key, bias in (self.logit_bias or {}).items()}
        return SamplingParams(**{name: value for name, value in given.items() if value is not None})


class CompletionBody(GenerationBody):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    logprobs: int | None = None
    echo: bool | None = None
    suffix: str | None = None
    add_special_tokens: bool | None = None

    @property
    def echo_only(self) -> bool:
        return bool(self.echo) and self.max_tokens == 0

    def sampling(self) -> SamplingParams:
        most = max(16, self.min_tokens or 0) if self.max_tokens is None else self.max_tokens
        return self._sampling(max_tokens=1 if self.echo_only else self.max_completion_tokens or most)

    def prompts(self) -> list[Any]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts: list[Any] = [self.prompt] if single else list(self.prompt)
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise RequestError("prompt", f"a call may ask for up to {MAX_CHOICES} answers")
        return prompts
