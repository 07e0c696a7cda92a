"""Renders output as a response object, and as the events that build one up."""

import json
import time

from raydec.api.backend import ApiError, Usage
from raydec.api.blocks import Block, BlockResponseBuilder
from raydec.api.body import parse_json_object
from raydec.api.response_builder import Json, error_body, named_event, speculation_fields
from raydec.api.responses.parsing import FREE_FORM_ARGUMENT, encode_reasoning, offered_tools
from raydec.api.responses.schemas import ResponsesBody, Tool, ToolOrNamespace
from raydec.inputs.request import ProcessedRequest

_ITEM_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


def _numbered(events: list[Json], first: int = 0) -> bytes:
    return b"".join(named_event(event | {"sequence_number": number}) for number, event in enumerate(events, first))


def _bare_response(response_id: str, model_name: str, created_at: int) -> Json:
    return {
        "id": response_id,
        "object": "response",
        "created_at": created_at,
        "model": model_name,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }


def _failure_events(response: Json, error: ApiError) -> list[Json]:
    """The published type puts an error's fields in the event, and OpenAI's server nests them, so both are sent."""
    nested = error_body(error)
    code = "server_error" if error.status >= 500 else "invalid_prompt"
    if error.code in ("context_length_exceeded", "rate_limit_exceeded"):  # clients act on these
        code = error.code
    failed = response | {"status": "failed", "error": {"code": code, "message": error.message}}
    return [nested["error"] | nested | {"type": "error"}, {"type": "response.failed", "response": failed}]


def failed_stream(model_name: str, error: ApiError) -> bytes:
    """Returns the whole stream of a request that was refused."""
    response = _bare_response("resp_refused", model_name, int(time.time()))
    return _numbered([{"type": "response.created", "response": response}, *_failure_events(response, error)])


def _echoed(tool: Tool) -> Json:
    fields = tool.model_dump(exclude={"tools"}, exclude_none=True)
    if isinstance(tool, ToolOrNamespace) and tool.type == "namespace":
        return {"description": ""} | fields | {"tools": list(map(_echoed, tool.tools))}
    return {"parameters": None, "strict": False} | fields if tool.type == "function" else fields


def _request_fields(body: ResponsesBody, request: ProcessedRequest) -> Json:
    """Returns the part of a response that repeats its request."""
    _, sampling = request.prompts[0]
    choice = body.tool_choice
    text_format = body.text.format if body.text else None
    return {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "max_output_tokens": body.max_output_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "metadata": body.metadata or {},
        "tools": [_echoed(tool) for tool in body.tools if tool.type in ("function", "custom", "namespace")],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": body.reasoning.model_dump() if body.reasoning else None,
        "text": {
            "format": text_format.model_dump(by_alias=True, exclude_none=True) if text_format else {"type": "text"}
        },
        "truncation": "disabled",
    }


class ResponsesBuilder(BlockResponseBuilder):
    """Renders the output of /v1/responses. Each block is one output item."""

    def __init__(self, body: ResponsesBody, request: ProcessedRequest, model_name: str, can_store: bool) -> None:
        super().__init__(bool(body.stream))
        stores = can_store and body.store
        self._random_id = request.id.removeprefix("resp_")
        bare = _bare_response(request.id, model_name, request.created_at)
        self._response = bare | _request_fields(body, request) | {"store": stores}
        self._input = json.dumps(body.items).encode() if stores else None
        # Most clients show only a summary, so one that asks for it gets all of the reasoning as that.
        self._as_summary = bool(body.reasoning and body.reasoning.summary not in (None, "none"))
        self._encodes_reasoning = "reasoning.encrypted_content" in body.include
        offered = offered_tools(body)
        # A model may leave the namespace out of a name.
        self._tools = {each.tool.name: each for each in offered} | {each.prompt_name: each for each in offered}

    def stored_values(self) -> dict[str, bytes]:
        return {"input": self._input, "response": json.dumps(self._response).encode()} if self._input else {}

    def error_events(self, error: ApiError) -> bytes:
        return self._encode(_failure_events(self._response, error))

    def _encode(self, events: list[Json]) -> bytes:
        return _numbered(events, self.next_event_number)

    def _whole_body(self, usage: Usage) -> Json:
        is_cut_short = self._last.finish_reason == "length"
        self._response |= {
            "status": "incomplete" if is_cut_short else "completed",
            "completed_at": None if is_cut_short else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "output": list(map(self._done_item, self._blocks)),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            **speculation_fields(usage),
        }
        return self._response

    def _on_start(self, usage: Usage) -> list[Json]:
        return [{"type": "response.created", "response": self._response}, self._idle_event()]

    def _idle_event(self) -> Json:
        return {"type": "response.in_progress", "response": self._response}

    def _on_end(self, usage: Usage) -> list[Json]:
        response = self._whole_body(usage)
        return [{"type": f"response.{response['status']}", "response": response}]

    def _on_block_start(self, block: Block) -> list[Json]:
        added = {"type": "response.output_item.added", "output_index": block.index, "item": self._empty_item(block)}
        return [added] if block.kind == "call" else [added, self._part_event(block, "added")]

    def _on_block_text(self, block: Block, text: str) -> list[Json]:
        """A free-form input is inside a JSON string, and is sent once it is whole."""
        return [] if self._is_free_form(block) else [self._text_event(block, "delta", delta=text)]

    def _on_block_end(self, block: Block) -> list[Json]:
        item = self._done_item(block)
        if self._is_free_form(block):
            text = item["input"]
            events = [self._text_event(block, "delta", delta=text), self._text_event(block, "done", input=text)]
        elif block.kind == "call":
            events = [self._text_event(block, "done", name=item["name"], arguments=block.text)]
        else:
            events = [self._text_event(block, "done", text=block.text), self._part_event(block, "done")]
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def _is_free_form(self, block: Block) -> bool:
        return block.kind == "call" and block.name in self._tools and self._tools[block.name].tool.type == "custom"

    def _is_summary(self, block: Block) -> bool:
        return block.kind == "reasoning" and self._as_summary

    def _item_id(self, block: Block) -> str:
        prefix = "ctc" if self._is_free_form(block) else _ITEM_ID_PREFIXES[block.kind]
        return f"{prefix}_{self._random_id}_{block.index}"

    def _empty_item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": "in_progress"}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": []}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": []}
        tool, namespace = self._tools.get(block.name, (None, None))
        item |= {"call_id": f"call_{self._random_id}_{block.index}", "name": tool.name if tool else block.name}
        if namespace:
            item["namespace"] = namespace.name
        if self._is_free_form(block):
            return item | {"type": "custom_tool_call", "input": ""}
        return item | {"type": "function_call", "arguments": ""}

    def _done_item(self, block: Block) -> Json:
        is_cut_short = self._last.finish_reason == "length" and block is self._blocks[-1]
        item = self._empty_item(block) | {"status": "incomplete" if is_cut_short else "completed"}
        if self._is_free_form(block):
            text = (parse_json_object(block.text) or {}).get(FREE_FORM_ARGUMENT)
            return item | {"input": text if isinstance(text, str) else block.text}
        if block.kind == "call":
            return item | {"arguments": block.text}
        if block.kind == "reasoning" and self._encodes_reasoning:
            item["encrypted_content"] = encode_reasoning(block.text)
        return item | {"summary" if self._is_summary(block) else "content": [self._part(block)]}

    def _part(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return {"type": "summary_text" if self._as_summary else "reasoning_text", "text": block.text}

    def _location(self, block: Block) -> Json:
        location = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            location["summary_index" if self._is_summary(block) else "content_index"] = 0
        return location

    def _part_event(self, block: Block, moment: str) -> Json:
        name = "reasoning_summary_part" if self._is_summary(block) else "content_part"
        return {"type": f"response.{name}.{moment}", **self._location(block), "part": self._part(block)}

    def _text_event(self, block: Block, moment: str, **fields: object) -> Json:
        if block.kind == "text":
            name = "output_text"
            fields["logprobs"] = []
        elif block.kind == "reasoning":
            name = "reasoning_summary_text" if self._as_summary else "reasoning_text"
        else:
            name = "custom_tool_call_input" if self._is_free_form(block) else "function_call_arguments"
        return {"type": f"response.{name}.{moment}", **self._location(block), **fields}
