"""What a wire format implements to render a request's output, and the pieces that the formats share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from raydec.api.backend import ApiError, Usage
from raydec.text.stream import Delta

Json = dict[str, Any]
EVENT_END = b"\n\n"


class ResponseBuilder(ABC):
    """Renders one request's output in a wire format. Deltas are keyed by choice index.

    For a stream to be resumed, the events of a delta must not depend on how the earlier output was divided.
    """

    streaming: bool  # whether the client asked for server-sent events
    next_event_number = 0  # set before each call that returns events, for a format that numbers them

    @abstractmethod
    def body(self, deltas: dict[int, Delta], usage: Usage) -> Json:
        """Returns the response of a request that isn't streamed. Each delta is a choice's whole output."""

    @abstractmethod
    def events(self, deltas: dict[int, Delta], get_usage: Callable[[], Usage]) -> bytes:
        """Returns the events for new output, which may be none."""

    @abstractmethod
    def final_events(self, get_usage: Callable[[], Usage]) -> bytes:
        """Returns the events that end a successful stream."""

    @abstractmethod
    def error_events(self, error: ApiError) -> bytes:
        """Returns the events that end a stream that has failed midway."""

    def first_events(self, get_usage: Callable[[], Usage]) -> bytes:
        """Returns the events that open a stream, before any output."""
        return b""

    def error_body(self, error: ApiError) -> Json:
        """Returns the response of a request that fails before anything is sent."""
        return error_body(error)

    def keep_alive(self, get_usage: Callable[[], Usage]) -> bytes:
        """Returns what to send when a stream has had nothing to say for a while.

        No blank line follows the comment, since OpenAI's Python client would then make an empty event of the last id.
        """
        return b": keep-alive\n"

    def stored_values(self) -> dict[str, bytes]:
        """Returns what to keep of a finished request in the response store, by name."""
        return {}


def error_body(error: ApiError) -> Json:
    """Returns an error in OpenAI's shape, which every route but Anthropic's uses."""
    if error.status == 429:
        error_type = "rate_limit_error"
    elif error.status >= 500:
        error_type = "server_error"
    else:
        error_type = "invalid_request_error"
    return {"error": {"message": str(error), "type": error_type, "param": error.param, "code": error.code}}


def speculation_fields(usage: Usage) -> Json:
    return {"speculation": vars(usage.speculation) | {"acceptance_length": usage.speculation.acceptance_length}}


def data_event(payload: Json) -> bytes:
    """Encodes a server-sent event. It is pure ASCII, because some clients end a line at characters such as U+2028."""
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n".encode()


def named_event(payload: Json) -> bytes:
    """Encodes a server-sent event whose name is the payload's `type`."""
    return f"event: {payload['type']}\n".encode() + data_event(payload)
