"""Runs a request and sends its output, as one JSON body or as server-sent events. A disconnection cancels it."""

import asyncio
import json
import math
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from raydec.api.backend import ApiError, Backend, RequestOutput
from raydec.api.event_stream import EventStream
from raydec.api.response_builder import Json, ResponseBuilder
from raydec.api.response_store import ResponseStore
from raydec.inputs.request import ProcessedRequest
from raydec.text.stream import Delta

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
        self,
        backend: Backend,
        request: ProcessedRequest,
        builder: ResponseBuilder,
        events: EventStream,
        store: ResponseStore | None,
    ) -> None:
        super().__init__()
        self._backend = backend
        self._request = request
        self._builder = builder
        self._events = events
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
                await self._send_events(output, send)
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

    async def _wait_for_output(self, output: RequestOutput, deadline: float) -> bool:
        """Returns False if by then there is neither output that the client lacks, nor the end."""
        while (deltas := await _next_before(output, deadline)) is not None:
            self._events.add(deltas)
            if not self._events.is_catching_up:
                return True
        return False

    async def _send_events(self, output: RequestOutput, send: Send) -> None:
        """Raises ApiError only before it has sent the status."""
        has_output = await self._wait_for_output(output, _from_now(EARLY_ERROR_SECONDS))
        headers = Headers(_EVENT_STREAM_HEADERS | self._extra_headers).raw
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        keep_alive_at = _from_now(KEEP_ALIVE_SECONDS)
        try:
            while not self._events.has_ended:
                events = self._events.new_events(output.usage)
                if not events and (not has_output or _from_now(0) >= keep_alive_at):
                    events = self._events.keep_alive(output.usage)
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                    keep_alive_at = _from_now(KEEP_ALIVE_SECONDS)
                has_output = await self._wait_for_output(output, keep_alive_at)
            last_events = self._events.final_events(output.usage)
            await self._store_response()
        except ApiError as error:
            last_events = self._events.error_events(error)
        await send({"type": "http.response.body", "body": last_events})

    async def _store_response(self) -> None:
        """This comes before the last bytes, so that the next turn finds it. A failure doesn't cost the answer."""
        if self._store and (values := self._builder.stored_values()):
            with suppress(ApiError):
                await self._store.save(self._request.caller.name, self._request.id, values)
