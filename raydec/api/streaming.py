"""Runs a request and sends its output, as one JSON body or as server-sent events. A disconnection cancels it."""

import asyncio
import json
import math
from collections.abc import Callable
from typing import Any, Protocol

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from raydec.api.backend import ApiError, Backend, RequestOutput, Usage
from raydec.inputs.request import ProcessedRequest
from raydec.text.stream import Delta

Json = dict[str, Any]

# How long a client is told to wait after a 429 or a 503, unless the error says.
_RETRY_AFTER_SECONDS = 2
_EVENT_STREAM_HEADERS = ((b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache"))


class ResponseBuilder(Protocol):
    """Renders one request's output in a wire format. Deltas are keyed by choice index."""

    @property
    def streaming(self) -> bool:
        """Whether the client asked for server-sent events."""

    def body(self, deltas: dict[int, Delta], usage: Usage) -> Json:
        """Returns the response of a request that isn't streamed. Each delta is a choice's whole output."""

    def events(self, deltas: dict[int, Delta], get_usage: Callable[[], Usage]) -> bytes:
        """Returns the events for new output, which may be none."""

    def final_events(self, get_usage: Callable[[], Usage]) -> bytes:
        """Returns the events that end a successful stream."""

    def error_body(self, error: ApiError) -> Json:
        """Returns the response of a request that fails before anything is sent."""

    def error_events(self, error: ApiError) -> bytes:
        """Returns the events that end a stream that has failed midway."""


def data_event(payload: Json) -> bytes:
    """Encodes a server-sent event. It is pure ASCII, because some clients end a line at characters such as U+2028."""
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n".encode()


def json_error_response(error: ApiError, body: Json) -> JSONResponse:
    """Wraps a wire format's error body with the error's status and headers."""
    retry_after = math.ceil(error.retry_after_seconds) or _RETRY_AFTER_SECONDS
    headers = {"Retry-After": str(retry_after)} if error.status in (429, 503) else None
    return JSONResponse(body, error.status, headers)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class GenerationResponse(Response):
    """Starts a request on the backend when the response is sent, and closes it however the exchange ends.

    Nothing is sent before the first token, so a request that fails in the queue gets an HTTP error status.
    """

    def __init__(self, backend: Backend, request: ProcessedRequest, builder: ResponseBuilder) -> None:
        super().__init__()
        self._backend = backend
        self._request = request
        self._builder = builder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.ensure_future(self._respond(scope, receive, send))
        disconnected = asyncio.ensure_future(_wait_for_disconnect(receive))
        try:
            await asyncio.wait((responding, disconnected), return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()  # raises its exception, if any
        finally:
            responding.cancel()
            disconnected.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        output = None
        try:
            output = self._backend.start(self._request)
            if self._builder.streaming:
                await self._send_events(output, await output.next(), send)
                return
            deltas = await output.complete()
            response = JSONResponse(self._builder.body(deltas, output.usage()))
        except ApiError as error:
            response = json_error_response(error, self._builder.error_body(error))
        finally:
            if output:
                output.close()
        await response(scope, receive, send)

    async def _send_events(self, output: RequestOutput, deltas: dict[int, Delta], send: Send) -> None:
        """Sends the first `deltas`, and then the rest of the output as it arrives."""
        await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_STREAM_HEADERS)})
        try:
            while deltas:
                if events := self._builder.events(deltas, output.usage):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                deltas = await output.next()
            last_events = self._builder.final_events(output.usage)
        except ApiError as error:
            last_events = self._builder.error_events(error)
        await send({"type": "http.response.body", "body": last_events})
