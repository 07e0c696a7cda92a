"""The body of /v1/responses, and how it refers to stored responses."""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from raydec.api.backend import ApiError
from raydec.api.body import FailFastList, JsonObject
from raydec.api.conversation import Content
from raydec.api.generation_body import GenerationBody
from raydec.core.errors import RequestError
from raydec.inputs.request import MAX_MESSAGES
from raydec.inputs.tools import MAX_TOOLS

RESPONSE_ID = re.compile(r"resp_[\da-f]{24}")
_ITEM_ID = re.compile(r"[a-z]+_([\da-f]{24})_\d{1,9}")  # an output item's id holds its response's
_MAX_REFERENCED_RESPONSES = 1024


class Tool(JsonObject):
    """A function, a free-form tool, or a hosted tool, of which only the type is read."""

    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None  # of a free-form tool's input

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("type", "function") not in ("function", "custom", "namespace"):
            return {"type": values["type"]}
        return values | values["function"] if isinstance(values.get("function"), dict) else values  # as chat nests it


class ToolOrNamespace(Tool):
    tools: FailFastList[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)


class ToolName(JsonObject):
    type: str = "function"
    name: str = ""
    namespace: str | None = None


class ToolChoice(ToolName):
    mode: Literal["auto", "required"] = "auto"  # of `allowed_tools`
    tools: FailFastList[ToolName] = Field(default_factory=list)


class MessageItem(JsonObject):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""


class ReasoningItem(JsonObject):
    content: FailFastList[dict[str, Any]] = Field(default_factory=list)
    summary: FailFastList[dict[str, Any]] = Field(default_factory=list)
    encrypted_content: str = ""


class CallItem(JsonObject):
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None  # of a function
    input: str = ""  # of a free-form tool


class CallOutputItem(JsonObject):
    call_id: str = ""
    output: Content | dict[str, Any] = ""


class ToolsItem(JsonObject):
    tools: FailFastList[ToolOrNamespace] = Field(default_factory=list, max_length=MAX_TOOLS)


class TextFormat(JsonObject):
    may_be_empty = ("schema",)

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False


class TextOptions(JsonObject):
    format: TextFormat | None = None


class ReasoningOptions(JsonObject):
    effort: str | None = None
    summary: str | None = None


class ResponsesBody(GenerationBody):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "background": (False,),
        "conversation": (),
        "moderation": (),
        "n": (1,),
        "prompt": (),
        "top_logprobs": (0,),
    }

    input: FailFastList[dict[str, Any]] | str = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    include: FailFastList[str] = Field(default_factory=list)
    max_output_tokens: int | None = Field(None, ge=1, lt=2**63)
    tools: FailFastList[ToolOrNamespace] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    metadata: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def items(self) -> list[dict[str, Any]]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        if len(self.input) > MAX_MESSAGES:
            raise RequestError("input", f"may hold up to {MAX_MESSAGES} items")
        return self.input

    def stored_keys(self) -> list[str]:
        """A response is stored as `ID/response`, and all of the conversation before it as `ID/input`."""
        keys = list(dict.fromkeys(_response_key(item) for item in self.items if _is_reference(item)))
        if len(keys) > _MAX_REFERENCED_RESPONSES:
            raise RequestError("input", f"may refer to the items of up to {_MAX_REFERENCED_RESPONSES} responses")
        if self.previous_response_id:
            if not RESPONSE_ID.fullmatch(self.previous_response_id):
                raise self._previous_not_found()
            keys += [f"{self.previous_response_id}/{name}" for name in ("input", "response")]
        return keys

    def with_stored(self, stored: Mapping[str, bytes]) -> Self:
        values = {key: json.loads(zlib.decompress(value)) for key, value in stored.items()}
        items = []
        if previous := self.previous_response_id:
            if not {f"{previous}/input", f"{previous}/response"} <= values.keys():
                raise self._previous_not_found()
            items = values[f"{previous}/input"] + values[f"{previous}/response"]["output"]
        outputs = (value["output"] for key, value in values.items() if key.endswith("/response"))
        by_id = {item["id"]: item for output in outputs for item in output}
        referenced = set()
        for item in self.items:
            if _is_reference(item):
                if item["id"] not in by_id:
                    raise _item_not_found(item)
                if item["id"] in referenced:  # which would let a small body stand for a huge one
                    raise RequestError("input", f"refers to the item {item['id']} twice")
                referenced.add(item["id"])
            items.append(by_id[item["id"]] if _is_reference(item) else item)
        return self.model_copy(update={"input": items})

    def _previous_not_found(self) -> ApiError:
        message = f"previous response with id {self.previous_response_id!r:.80} not found; it may have expired"
        return ApiError(400, "previous_response_not_found", message, "previous_response_id")


def _is_reference(item: dict[str, Any]) -> bool:
    return item.get("type") == "item_reference" or item.keys() == {"id"}


def _item_not_found(item: dict[str, Any]) -> ApiError:
    message = f"item with id {item.get('id')!r:.80} not found; it may have expired, or `store` was false"
    return ApiError(404, "item_not_found", message, "input")


def _response_key(item: dict[str, Any]) -> str:
    found = _ITEM_ID.fullmatch(str(item.get("id")))
    if not found:
        raise _item_not_found(item)
    return f"resp_{found[1]}/response"
