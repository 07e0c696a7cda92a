"""Runs a request and sends its output, as one JSON body or as server-sent events. A disconnection cancels it."""

import asyncio
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from raydec.api.backend import ApiError, Backend, RequestOutput, Usage
from raydec.api.response_store import ResponseStore
from raydec.inputs.request import ProcessedRequest
from raydec.text.stream import Delta

Json = dict[str, Any]

# How long a client is told to wait after a 429 or a 503, unless the error says.
_RETRY_AFTER_SECONDS = 2
EARLY_ERROR_SECONDS = 5.0  # how long a stream's status waits for its first token
KEEP_ALIVE_SECONDS = 10.0  # proxies cut a silent connection, often after 30 or 60 s
EVENT_STREAM = "text/event-stream"
_EVENT_STREAM_HEADERS = {
    "content-type": f"{EVENT_STREAM}; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the events back
}


class ResponseBuilder(ABC):
    """Renders one request's output in a wire format. Deltas are keyed by choice index."""

    streaming: bool  # whether the client asked for server-sent events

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

    def error_body(self, error: ApiError) -> Json:
        """Returns the response of a request that fails before anything is sent."""
        return error_body(error)

    def keep_alive(self, get_usage: Callable[[], Usage]) -> bytes:
        """Returns what to send when a stream has had nothing to say for a while."""
        return b": keep-alive\n\n"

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


def json_error_response(error: ApiError, body: Json) -> JSONResponse:
    """Wraps a wire format's error body with the error's status and headers."""
    retry_after = math.ceil(error.retry_after_seconds) or _RETRY_AFTER_SECONDS
    headers = {"Retry-After": str(retry_after)} if error.status in (429, 503) else None
    return JSONResponse(body, error.status, headers)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _from_now(seconds: float) -> float:
    return asyncio.get_running_loop().time() + seconds


async def _next_before(output: RequestOutput, deadline: float) -> dict[int, Delta] | None:
    """Returns None if there is no output by then."""
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            return await output.next()
    return None


class GenerationResponse(Response):
    """Starts a request on the backend when the response is sent, and closes it however the exchange ends.

    A stream's status waits briefly for the first token, so that a request which fails early gets an HTTP error.
    """

    def __init__(
        self, backend: Backend, request: ProcessedRequest, builder: ResponseBuilder, store: ResponseStore | None
    ) -> None:
        super().__init__()
        self._backend = backend
        self._request = request
        self._builder = builder
        self._store = store
        self._extra_headers = {"x-raydec-warnings": json.dumps(request.warnings)} if request.warnings else {}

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
                await self._send_events(output, await _next_before(output, _from_now(EARLY_ERROR_SECONDS)), send)
                return
            body = self._builder.body(await output.complete(), output.usage())
            await self._store_response()
            warnings = {"warnings": self._request.warnings} if self._request.warnings else {}
            response = JSONResponse(body | warnings, headers=self._extra_headers)
        except ApiError as error:
            response = json_error_response(error, self._builder.error_body(error))
        finally:
            if output:
                output.close()
        await response(scope, receive, send)

    async def _send_events(self, output: RequestOutput, deltas: dict[int, Delta] | None, send: Send) -> None:
        """Sends the first `deltas`, and then the rest of the output as it arrives."""
        headers = Headers(_EVENT_STREAM_HEADERS | self._extra_headers).raw
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        keep_alive_at = _from_now(KEEP_ALIVE_SECONDS)
        try:
            while deltas != {}:
                events = self._builder.events(deltas, output.usage) if deltas else b""
                if not events and (deltas is None or _from_now(0) >= keep_alive_at):
                    events = self._builder.keep_alive(output.usage)
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                    keep_alive_at = _from_now(KEEP_ALIVE_SECONDS)
                deltas = await _next_before(output, keep_alive_at)
            last_events = self._builder.final_events(output.usage)
            await self._store_response()
        except ApiError as error:
            last_events = self._builder.error_events(error)
        await send({"type": "http.response.body", "body": last_events})

    async def _store_response(self) -> None:
        """This comes before the last bytes, so that the next turn finds it. A failure doesn't cost the answer."""
        if self._store and (values := self._builder.stored_values()):
            with suppress(ApiError):
                await self._store.save(self._request.caller.name, self._request.id, values)
