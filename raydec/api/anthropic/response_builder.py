"""Renders output as Anthropic's messages, stream events and error bodies."""

from raydec.api.anthropic.schemas import MessagesBody
from raydec.api.backend import ApiError, Usage
from raydec.api.blocks import Block, BlockResponseBuilder
from raydec.api.conversation import decode_arguments
from raydec.api.response_builder import Json, named_event, speculation_fields
from raydec.inputs.request import ProcessedRequest

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_SIGNATURE = "raydec"  # nothing checks it, but clients drop a thinking block that has none
# The type of each kind of block's deltas, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> Json:
    error_type = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": str(error), "code": error.code}}


def _usage(usage: Usage) -> Json:
    """`input_tokens` leaves the cached ones out. Every prompt is cached, so none counts as a write."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


class MessageBuilder(BlockResponseBuilder):
    """Renders the output of /v1/messages. A client that didn't ask for thinking expects no block of it."""

    def __init__(self, body: MessagesBody, request: ProcessedRequest, model_name: str) -> None:
        super().__init__(bool(body.stream), shows_reasoning=body.thinks or bool(body.chat_template_kwargs))
        self._message = {"id": request.id, "type": "message", "role": "assistant", "model": model_name}
        self._call_prefix = request.id.replace("msg_", "toolu_")
        _, sampling = request.prompts[0]
        self._context_ends_first = body.max_tokens is None or (sampling.max_tokens or 0) < body.max_tokens

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)

    def error_events(self, error: ApiError) -> bytes:
        return named_event(error_body(error))

    def _encode(self, events: list[Json]) -> bytes:
        return b"".join(map(named_event, events))

    def _whole_body(self, usage: Usage) -> Json:
        content = {"content": list(map(self._content_block, self._blocks))}
        return self._message | content | self._stop_fields() | {"usage": _usage(usage)} | speculation_fields(usage)

    def _on_start(self, usage: Usage) -> list[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}
        return [{"type": "message_start", "message": self._message | empty}]

    def _idle_event(self) -> Json:
        return {"type": "ping"}

    def _on_end(self, usage: Usage) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop_fields(), "usage": _usage(usage)}
        return [delta | speculation_fields(usage), {"type": "message_stop"}]

    def _on_block_start(self, block: Block) -> list[Json]:
        content_block = self._content_block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content_block}]

    def _on_block_text(self, block: Block, text: str) -> list[Json]:
        delta_type, key = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": delta_type, key: text}}]

    def _on_block_end(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return [{"type": "content_block_delta", "index": block.index, "delta": signature}, stop]

    def _content_block(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
        call_id = f"{self._call_prefix}_{block.index}"
        return {"type": "tool_use", "id": call_id, "name": block.name, "input": decode_arguments(block.text)}

    def _stop_fields(self) -> Json:
        match self._last.finish_reason:
            case "tool_calls":
                reason = "tool_use"
            case "length":
                reason = "model_context_window_exceeded" if self._context_ends_first else "max_tokens"
            case _:
                reason = "stop_sequence" if self._last.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self._last.stop_string if reason == "stop_sequence" else None}
