"""The bodies of /v1/completions and /detokenize, and the fields that chat shares with completions.

These models check types. `SamplingParams` checks the ranges of the sampling fields.
"""

from typing import Any, Literal, Self

from pydantic import Field

from raydec.api.body import FailFastList, RequestBody, StrictModel
from raydec.core.errors import RequestError
from raydec.inputs.request import MAX_CHOICES

# Fields that OpenAI, vLLM or llama.cpp define, and that would change the output if they were honoured. On a route whose
# body doesn't declare one, it is refused unless it is null or has one of these values, which ask for nothing.
_UNSUPPORTED_FIELDS: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_cache_options": (),
    "prompt_cache_retention": ("in_memory", "in-memory"),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "service_tier": ("auto", "default"),
    "skip_special_tokens": (True,),
    "store": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}

# Text, or a list of typed parts such as {"type": "text", "text": "..."}.
Content = str | FailFastList[dict[str, Any]]


class OpenAIBody(RequestBody):
    """A body that refuses the known fields that this server can't honour, and ignores other unknown fields."""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        body = super().parse(raw)
        for name, value in (body.model_extra or {}).items():
            if name in _UNSUPPORTED_FIELDS and value is not None and value not in _UNSUPPORTED_FIELDS[name]:
                raise RequestError(name, "is not supported")
        return body


class StreamOptions(StrictModel):
    include_usage: bool | None = None  # in a last chunk of its own
    continuous_usage_stats: bool | None = None  # in every chunk
    include_obfuscation: Literal[False] | None = None


class SpeculationOptions(StrictModel, extra="forbid"):
    """raydec's own options for one request's speculative decoding."""

    max_depth: int | None = Field(None, ge=0)
    drafter: str | None = None
    learn: bool | None = None  # whether a server that learns a drafter may capture this request
    detail: bool | None = None  # whether each choice lists its steps, and which tokens were drafts


class NamedSchema(StrictModel):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp's clients put the schema


class StructuredOutputs(StrictModel, extra="forbid"):
    """vLLM's way to ask for an output format. At most one field may be set."""

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: FailFastList[str] | None = Field(None, min_length=1)


class PredictedOutput(StrictModel):
    """Text that the client expects as the output. It is used as a draft, and never changes the output."""

    type: Literal["content"] = "content"
    content: Content


class GenerationBody(OpenAIBody):
    """The fields that chat and completions share."""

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
    stop: str | FailFastList[str] | None = None
    stop_token_ids: FailFastList[int] | None = None
    ignore_eos: bool | None = None
    speculation: SpeculationOptions | None = None
    cache_salt: str | None = None
    priority: int | None = Field(None, ge=-(2**31), lt=2**31)
    deadline_ms: int | None = Field(None, ge=1, lt=2**31)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # vLLM's older names for the fields of `structured_outputs`.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: FailFastList[str] | None = Field(None, min_length=1)
    prediction: PredictedOutput | None = None


class CompletionBody(GenerationBody):
    """The body of /v1/completions."""

    prompt: str | FailFastList[int] | FailFastList[str] | FailFastList[FailFastList[int]]
    logprobs: int | None = None
    echo: bool | None = None
    suffix: str | None = None
    add_special_tokens: bool | None = None

    @property
    def prompts(self) -> list[Any]:
        """The one prompt or several that `prompt` holds. Each is text, or a list of token ids."""
        is_single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single else list(self.prompt)

    @property
    def echo_only(self) -> bool:
        """Whether the client wants only its prompt back, usually for the logprobs."""
        return bool(self.echo) and self.max_tokens == 0


class DetokenizeBody(OpenAIBody):
    """The body of /detokenize."""

    tokens: FailFastList[int]
