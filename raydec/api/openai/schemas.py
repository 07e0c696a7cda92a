"""The bodies of /v1/completions and /detokenize, and the fields that chat shares with completions."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from raydec.api.body import FailFastList, JsonObject, RequestBody
from raydec.api.conversation import Content
from raydec.api.generation_body import GenerationBody
from raydec.inputs.request import MAX_CHOICES


class OpenAIBody(RequestBody):
    """A body that refuses the fields of OpenAI, vLLM and llama.cpp that this server can't honour."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "add_generation_prompt": (True,),
        "add_special_tokens": (False,),
        "audio": (),
        "best_of": (0, 1),
        "chat_template": (),
        "continue_final_message": (False,),
        "documents": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": (),
        "guided_whitespace_pattern": (),
        "length_penalty": (1,),
        "logits_processors": (),
        "modalities": (["text"],),
        "moderation": (),
        "prompt_embeds": (),
        "structural_tag": (),
        "suffix": (),
        "tool_choice": ("none", "auto"),
        "tools": (),
        "top_logprobs": (0,),
        "truncation_side": ("left",),
        "use_beam_search": (False,),
        "web_search_options": (),
    }


class StreamOptions(JsonObject):
    include_usage: bool | None = None  # in a last chunk of its own
    continuous_usage_stats: bool | None = None  # in every chunk
    include_obfuscation: Literal[False, True] | None = None  # a hint, which has no effect


class NamedSchema(JsonObject):
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(JsonObject):
    may_be_empty = ("schema",)

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp's clients put the schema


class StructuredOutputs(JsonObject, extra="forbid"):
    """vLLM's way to ask for an output format. At most one field may be set."""

    may_be_empty = ("json",)

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: FailFastList[str] | None = Field(None, min_length=1)
    grammar: str | None = None


class PredictedOutput(JsonObject):
    """Text that the client expects as the output. It is used as a draft, and never changes the output."""

    type: Literal["content"] = "content"
    content: Content


class ChoicesBody(GenerationBody, OpenAIBody):
    """The fields that chat and completions share."""

    may_be_empty = ("guided_json",)

    stream_options: StreamOptions | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**63)
    prompt_logprobs: int | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None  # in logprobs
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # vLLM's older names for the fields of `structured_outputs`, and llama.cpp's for a grammar.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: FailFastList[str] | None = Field(None, min_length=1)
    guided_grammar: str | None = None
    grammar: str | None = None
    prediction: PredictedOutput | None = None

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("response_format") in ("text", "json", "json_object"):
            values["response_format"] = {"type": "text" if values["response_format"] == "text" else "json_object"}
        if values.get("best_of") == values.get("n"):
            values.pop("best_of", None)
        return super().translate(values)


class CompletionBody(ChoicesBody):
    """The body of /v1/completions."""

    prompt: str | FailFastList[int] | FailFastList[str] | FailFastList[FailFastList[int]]
    logprobs: int | None = None
    echo: bool | None = None
    suffix: str | None = None
    add_special_tokens: bool | None = None

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        if isinstance(values.get("logprobs"), bool):  # as chat takes it
            values["logprobs"] = values.pop("top_logprobs", None) or 0 if values["logprobs"] else None
        return super().translate(values)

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
